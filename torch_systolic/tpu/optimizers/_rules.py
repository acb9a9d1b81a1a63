"""Update rules. Each step lends a group's state to an optimizer of `torch.optim`, and takes it back."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree


@dataclasses.dataclass
class ParamGroup:
    """Weights and their optimizer state, by name. A step changes its tensors in place."""

    params: dict[str, Tensor]
    opt_state_m: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """First moments, or momentum."""
    opt_state_v: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """Second moments."""
    opt_steps: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """How many updates each weight has had. As in `torch.optim`, they are on the CPU."""


_pytree.register_dataclass(ParamGroup)


class Optimizer(abc.ABC):
    """A rule for updating weights. Calling it takes a step."""

    def __init__(self, **defaults: Any) -> None:
        self.defaults = defaults
        """Its settings, by `torch.optim`'s names. Change `defaults["lr"]` to follow a schedule."""

    @abc.abstractmethod
    def init_param_group(self, params: Mapping[str, Tensor] | torch.nn.Module) -> Any:
        """The state before the first step. A module's weights are named as by `named_parameters`, with _ for dots."""

    @abc.abstractmethod
    def step(self, param_group: Any, grads: Mapping[str, Tensor]) -> Any:
        """Updates the weights that have a gradient in `grads`, and returns the group."""

    def __call__(self, param_group: Any, grads: Mapping[str, Tensor]) -> Any:
        return self.step(param_group, grads)


def by_flat_name(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    weights: dict[str, torch.nn.Parameter] = {}
    for name, weight in module.named_parameters():
        if weights.setdefault(flat := name.replace(".", "_"), weight) is not weight:
            raise ValueError(f"{name!r} and another parameter would both be named {flat!r}; rename one of them")
    return weights


class _OnTorch(Optimizer):
    ParamGroup = ParamGroup

    def __init__(
        self, kind: type[torch.optim.Optimizer], moments: tuple[str, ...], in_bfloat16: bool, **defaults: Any
    ) -> None:
        """`moments` are `kind`'s names for the group's `opt_state_m` and `opt_state_v`, as far as it has them."""
        super().__init__(**defaults)
        self._kind, self._moments = kind, moments
        self._in_bfloat16 = in_bfloat16
        # It checks the settings.
        kind([torch.empty(1, 1, device="meta")], **defaults)

    def init_param_group(self, params: Mapping[str, Tensor] | torch.nn.Module) -> Any:
        named = by_flat_name(params) if isinstance(params, torch.nn.Module) else params
        weights = {name: weight.detach() for name, weight in named.items()}
        moments = [
            {name: torch.zeros_like(weight, dtype=self._moment_dtype(weight)) for name, weight in weights.items()}
            for _ in self._moments
        ]
        group = ParamGroup(weights, *moments)
        group.opt_steps = {name: torch.zeros((), dtype=torch.int64, device="cpu") for name in weights}
        return group

    def _moment_dtype(self, weight: Tensor) -> torch.dtype:
        return torch.bfloat16 if self._in_bfloat16 else _wide(weight)

    @torch.no_grad()
    def step(self, param_group: Any, grads: Mapping[str, Tensor]) -> Any:
        if unknown := [name for name in grads if name not in param_group.params]:
            raise ValueError(f"grads has {unknown[0]!r}, which the group lacks; use the names of `param_group.params`")
        weights = {name: param_group.params[name] for name, grad in grads.items() if grad is not None}
        if not weights:
            return param_group
        # The update is computed in float32 or wider, since a narrow moment would round a step's change away.
        widened = {name: weight.detach().to(_wide(weight)) for name, weight in weights.items()}
        inner = self._kind(list(widened.values()), **self.defaults)
        stored = dict(zip(self._moments, (param_group.opt_state_m, param_group.opt_state_v), strict=False))
        for name, weight in widened.items():
            weight.grad = grads[name].to(weight.dtype)
            # For a first step it makes its own state, since SGD's is not zeros.
            if count := int(param_group.opt_steps[name]):
                inner.state[weight] = {key: moments[name].to(weight.dtype) for key, moments in stored.items()}
                inner.state[weight]["step"] = torch.tensor(float(count), device="cpu")
        inner.step()
        for name, weight in widened.items():
            if weights[name].dtype != weight.dtype:
                weights[name].copy_(weight)
            param_group.opt_steps[name] += 1
            for key, moments in stored.items():
                moment = inner.state[weight][key]
                # A loaded group may have moments of another dtype.
                moments[name] = moments[name].to(self._moment_dtype(weight))
                moments[name].copy_(
                    _dithered(moment, int(param_group.opt_steps[name])) if self._in_bfloat16 else moment
                )
        return param_group


def _wide(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _dithered(moment: Tensor, step: int) -> Tensor:
    """Rounds to bfloat16 up or down, so that the errors of successive steps cancel.

    Rounding to the nearest would lose any change below 0.2%, and a moment that decays by 0.999 would stop growing at a
    quarter of its value. The threshold moves by the golden ratio at each step, which spreads it evenly.
    """
    bits = moment.float().view(torch.int32) + step * 40503 % 65536
    return (bits & -65536).view(torch.float32).where(moment.isfinite(), moment)


class AdamW(_OnTorch):
    """`torch.optim.AdamW`, with moments in float32 or wider.

    With `use_bfloat16_moments` they take half the memory. They are then rounded up and down in turn, which keeps them
    within a few percent of their values.
    """

    def __init__(
        self,
        lr: float = 1e-3,
        weight_decay: float = 1e-2,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_bfloat16_moments: bool = False,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "betas": (beta1, beta2), "eps": eps}
        super().__init__(torch.optim.AdamW, ("exp_avg", "exp_avg_sq"), use_bfloat16_moments, **settings)


class Sgd(_OnTorch):
    """`torch.optim.SGD`."""

    def __init__(
        self,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(torch.optim.SGD, ("momentum_buffer",) * bool(momentum), False, nesterov=nesterov, **settings)


class Muon(_OnTorch):
    """`torch.optim.Muon`, which takes only matrices. `more` are its other settings, such as `ns_steps`."""

    def __init__(
        self,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        use_bfloat16_moments: bool = False,
        **more: Any,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        super().__init__(torch.optim.Muon, ("momentum_buffer",), use_bfloat16_moments, **settings, **more)
