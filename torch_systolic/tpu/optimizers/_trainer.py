"""A whole training step behind one call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_systolic import _C
from torch_systolic.tpu.optimizers._rules import Optimizer, by_flat_name

_LossFunction = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Tensor]


class SingleTraceTrainer:
    """Runs the forward pass, the backward pass and the update as one program.

    The device fuses them by itself. So nothing is traced, and a `compile_fn` is accepted but never called.

    The loss is `compute_loss_fn(model, args, kwargs)`. Without one it is the mean squared error from the targets,
    failing those the output's `loss`, and failing that the mean of its first tensor. With no optimizer, a step leaves
    its gradients in each parameter's `grad`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | None = None,
        compile_fn: Callable[..., Any] | None = None,
        compute_loss_fn: _LossFunction | None = None,
    ) -> None:
        if isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"{type(optimizer).__name__} is of torch.optim; pass one of torch.tpu.optimizers")
        self._model, self._optimizer, self._loss_function = model, optimizer, compute_loss_fn
        self._weights = by_flat_name(model)
        values = {name: weight.detach() for name, weight in self._weights.items()}
        self.param_group: Any = values if optimizer is None else optimizer.init_param_group(values)
        """The optimizer's group, whose weights are the model's own. With no optimizer, just those."""

    @property
    def params(self) -> dict[str, Tensor]:
        """The weights, by the model's names."""
        return {name: weight.detach() for name, weight in self._model.named_parameters()}

    def make_compiled_train_step(
        self, example_inputs: Any, example_targets: Any = None, compile_fn: Callable[..., Any] | None = None
    ) -> Callable[..., Tensor]:
        """Gives `step(inputs, targets=None)`, which returns the loss. A tuple or dict of inputs is unpacked."""

        def step(inputs: Any, targets: Any = None) -> Tensor:
            if (targets is None) != (example_targets is None):
                raise ValueError("give targets both to make_compiled_train_step and to each step, or to neither")
            loss = self._train(inputs, targets)
            if loss.device.type == "tpu":
                _C.launch_pending(loss.device)
            return loss

        return step

    @torch.enable_grad()
    def _train(self, inputs: Any, targets: Any) -> Tensor:
        loss = self._loss(inputs, targets)
        trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True) if trained else ()
        grads = dict(zip(trained, found, strict=True))
        if self._optimizer is None:
            for name, grad in grads.items():
                trained[name].grad = grad
        else:
            used = {name: grad for name, grad in grads.items() if grad is not None}
            self.param_group = self._optimizer.step(self.param_group, used)
            self._adopt(self.param_group.params)
        return loss.detach()

    def _adopt(self, values: Mapping[str, Tensor]) -> None:
        """An optimizer of the user's may return new tensors, and a group may have been loaded from a checkpoint."""
        for name, value in values.items():
            if value.data_ptr() != self._weights[name].data_ptr():
                self._weights[name].data = value

    def _loss(self, inputs: Any, targets: Any) -> Tensor:
        self._adopt(self.param_group if self._optimizer is None else self.param_group.params)
        kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
        args = () if isinstance(inputs, Mapping) else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        if self._loss_function is not None:
            return self._loss_function(self._model, args, kwargs)
        output = self._model(*args, **kwargs)
        if targets is not None:
            return F.mse_loss(output, targets)
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        first = next((leaf for leaf in tree_leaves([own, output]) if isinstance(leaf, Tensor)), None)
        if first is None:
            raise TypeError(f"the model gave a {type(output).__name__}, which holds no loss; pass compute_loss_fn")
        return first.mean()
