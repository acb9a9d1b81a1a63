"""JAX's splash attention, a Pallas kernel, with its gradient. Importing this imports JAX."""

import concurrent.futures
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_systolic._kernels import derivatives, jax_export, windowed
from torch_systolic._kernels.derivatives import Tensors
from torch_systolic._kernels.jax_export import Exported, Target, Types, jax


class Settings(NamedTuple):
    is_causal: bool
    # How many keys before its own a query sees, and as many after unless it is causal. -1 is all.
    window: int
    block_q: int
    block_kv: int


def _attention(types: Types, settings: Settings) -> Any:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    (_, heads, queries, _), (_, _, keys, _) = types[0][0], types[1][0]
    if settings.window >= 0:
        mask: Any = splash.LocalMask(
            (queries, keys), (settings.window, 0 if settings.is_causal else settings.window), 0
        )
    else:
        mask = (splash.CausalMask if settings.is_causal else splash.FullMask)((queries, keys))
    rows, columns = settings.block_q, settings.block_kv
    blocks = splash.BlockSizes(rows, columns, columns, rows, columns, columns, rows, columns)
    return jax.vmap(splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * heads), block_sizes=blocks))


@functools.lru_cache(64)
def _exported(types: Types, settings: Settings, target: Target) -> tuple[Exported, Exported]:
    """The first gives the output and the log-sum-exp. The second takes the inputs, those two and the gradient."""

    def forward(*inputs: Any) -> Any:
        output, pull_back = jax.vjp(_attention(types, settings), *inputs)
        (totals,) = (leaf for leaf in jax.tree.leaves(pull_back) if _is_totals(leaf, output))
        return output, totals

    def backward(query: Any, key: Any, value: Any, output: Any, totals: Any, grad: Any) -> Any:
        # Both results of this forward pass are replaced by the saved ones, so it never runs.
        again, pull_back = jax.vjp(_attention(types, settings), query, key, value)
        saved = jax.tree.map(lambda x: output if x is again else totals if _is_totals(x, output) else x, pull_back)
        return saved(grad)

    first = jax_export.export(forward, types, target.for_tpu)
    both = first, jax_export.export(backward, types + first.results + first.results[:1], target.for_tpu)
    if target.for_tpu and (error := _failure(types, *both)):
        # Unlike a refusal, a lack of device memory may pass, so it is raised as it is and not remembered.
        is_passing = isinstance(error, torch.OutOfMemoryError) and "vmem" not in str(error).lower()
        raise error if is_passing else RefusedError(error)
    return both


def _is_totals(residual: Any, output: Any) -> bool:
    return bool(residual.shape == output.shape[:3] and residual.dtype == "float32")


class RefusedError(RuntimeError):
    """The TPU compiler does not take the kernel."""


def _failure(types: Types, forward: Exported, backward: Exported) -> BaseException | None:
    """A refusal inside the user's step would cost that step. A thread of its own has its own pending work."""

    def attempt() -> None:
        inputs = [torch.zeros(shape, dtype=dtype, device="tpu") for shape, dtype in types]
        results = forward(inputs)
        sum(grad.sum() for grad in backward([*inputs, *results, results[0]])).item()  # type: ignore[union-attr]

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).exception()


@functools.lru_cache(64)
def is_accepted(types: Types, settings: Settings, target: Target) -> bool:
    try:
        _exported(types, settings, target)
    except RefusedError as error:
        warnings.warn(
            f"the compiler refused splash attention, so the tiled attention runs instead: {error}", stacklevel=1
        )
        return False
    return True


def _both(inputs: list[Tensor], settings: list[int]) -> tuple[Exported, Exported]:
    return _exported(jax_export.types_of(inputs), Settings(bool(settings[0]), *settings[1:]), jax_export.target())


@torch.library.custom_op("systolic::splash", mutates_args=())
def splash(inputs: list[Tensor], settings: list[int]) -> list[Tensor]:
    """`inputs` are the scaled query, the key and the value. The results are the output and the log-sum-exp."""
    return _both(inputs, settings)[0](inputs)


@splash.register_fake
def _(inputs: list[Tensor], settings: list[int]) -> list[Tensor]:
    return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in _both(inputs, settings)[0].results]


@torch.library.custom_op("systolic::splash_backward", mutates_args=())
def _splash_backward(tensors: list[Tensor], settings: list[int]) -> list[Tensor]:
    return _both(tensors[:3], settings)[1](tensors)


@_splash_backward.register_fake
def _(tensors: list[Tensor], settings: list[int]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[:3]]


def _backward(kept: Tensors, grads: Tensors, _wanted: Sequence[bool]) -> Tensors:
    inputs, settings, results = kept[:3], list(kept[3:-2]), kept[-2:]
    if grads[1] is not None:
        raise NotImplementedError("splash attention's log-sum-exp has no gradient; use flex_attention's")
    if not derivatives.needs_plain_ops(grads):
        return _splash_backward([*inputs, *results, grads[0]], settings)  # type: ignore[no-any-return]
    # The kernels have no second derivative. Under a transform, PyTorch's attention is its plain formula, which has.
    is_causal, window = bool(settings[0]), None if settings[1] < 0 else settings[1]
    pull_back = torch.func.vjp(lambda q, k, v: windowed.attention(q, k, v, 1.0, is_causal, window), *inputs)[1]
    return pull_back(grads[0])  # type: ignore[no-any-return]


derivatives.define(torch.ops.systolic.splash.default, keep=lambda *both: [*both[0], *both[1]], backward=_backward)
derivatives.define(torch.ops.systolic.splash_backward.default)
