"""A workload's whole training step as one donated `jax.jit` program: what an expert would write for a TPU."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
import torchax
from torchax import interop

from benchmarks import workloads
from benchmarks.workloads import BETAS, EPSILON, WEIGHT_DECAY

Arrays = dict[str, jax.Array]


class _MaxPool(torch.nn.Module):
    """torchax 0.0.13 cannot differentiate its own under JAX 0.10."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self.window = (1, 1, pool.kernel_size, pool.kernel_size)
        self.strides = (1, 1, pool.stride, pool.stride)
        self.padding = [(0, 0)] * 2 + [(pool.padding, pool.padding)] * 2

    def forward(self, images: torch.Tensor) -> Any:
        maxima = jax.lax.reduce_window(
            interop.jax_view(images), -jnp.inf, jax.lax.max, self.window, self.strides, self.padding
        )
        return interop.torch_view(maxima)


class _WithLoss(torch.nn.Module):
    def __init__(self, task: workloads.Task) -> None:
        super().__init__()
        self.model = task.model.train()
        for name, module in list(self.model.named_modules()):
            if isinstance(module, torch.nn.MaxPool2d):
                self.model.set_submodule(name, _MaxPool(module))
        self.loss = task.loss

    def forward(self, *batch: torch.Tensor) -> torch.Tensor:
        return self.loss(self.model, *batch)


def _array(tensor: torch.Tensor) -> jax.Array:
    return jnp.asarray(tensor.detach().numpy())


class JaxStep:
    def __init__(self, task: workloads.Task) -> None:
        self._module = _WithLoss(task)
        weights = {name: _array(tensor) for name, tensor in self._module.named_parameters()}
        moments = [{name: jnp.zeros_like(weight) for name, weight in weights.items()} for _ in BETAS]
        self._state: Any = (weights, *moments, jnp.float32(0))
        self._constants = {name: _array(one) for name, one in self._module.named_buffers()}, [*map(_array, task.batch)]
        torchax.enable_globally()
        self._jitted = jax.jit(self._step, donate_argnums=0)

    def __call__(self) -> float:
        self._state, loss = jax.block_until_ready(self._jitted(self._state, *self._constants))
        return float(loss)

    def stablehlo(self) -> str:
        return str(self._jitted.lower(self._state, *self._constants).as_text())

    def _loss(self, weights: Arrays, buffers: Arrays, batch: list[jax.Array]) -> Any:
        tensors, inputs = interop.torch_view((weights | buffers, batch))
        return interop.jax_view(torch.func.functional_call(self._module, tensors, tuple(inputs)))

    def _step(self, state: Any, buffers: Arrays, batch: list[jax.Array]) -> Any:
        weights, firsts, seconds, count = state
        loss, gradients = jax.value_and_grad(self._loss)(weights, buffers, batch)
        count += 1
        rate = workloads.LEARNING_RATE
        for name, gradient in gradients.items():
            firsts[name] = BETAS[0] * firsts[name] + (1 - BETAS[0]) * gradient
            seconds[name] = BETAS[1] * seconds[name] + (1 - BETAS[1]) * gradient * gradient
            spread = jnp.sqrt(seconds[name] / (1 - BETAS[1] ** count)) + EPSILON
            direction = firsts[name] / (1 - BETAS[0] ** count) / spread
            weights[name] = weights[name] * (1 - rate * WEIGHT_DECAY) - rate * direction
        return (weights, firsts, seconds, count), loss
