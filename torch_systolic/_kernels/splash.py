"""JAX's splash attention, a Pallas kernel, with its gradient. Importing this imports JAX."""

import concurrent.futures
import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_systolic._kernels import jax_export
from torch_systolic._kernels.jax_export import Exported, Types, jax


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
def _exported(types: Types, settings: Settings, for_tpu: bool) -> tuple[Exported, Exported]:
    """The first gives the output, then what the second needs besides the inputs and the gradient."""

    def forward(*inputs: Any) -> Any:
        output, pull_back = jax.vjp(_attention(types, settings), *inputs)
        return output, *jax.tree.leaves(pull_back)

    def backward(query: Any, key: Any, value: Any, grad: Any, *saved: Any) -> Any:
        # Only its structure is used, so the forward pass is not run again.
        _, pull_back = jax.vjp(_attention(types, settings), query, key, value)
        return jax.tree.unflatten(jax.tree.structure(pull_back), saved)(grad)

    first = jax_export.export(forward, types, for_tpu)
    both = first, jax_export.export(backward, types + first.results, for_tpu)
    if for_tpu and (refusal := _refusal(types, *both)):
        raise RefusedError(refusal)
    return both


class RefusedError(RuntimeError):
    """The TPU compiler does not take the kernel."""


def _refusal(types: Types, forward: Exported, backward: Exported) -> BaseException | None:
    """A refusal inside the user's step would cost that step. A thread of its own has its own pending work."""

    def attempt() -> None:
        inputs = [torch.zeros(shape, dtype=dtype, device="tpu") for shape, dtype in types]
        sum(grad.sum() for grad in backward([*inputs, *forward(inputs)])).item()  # type: ignore[union-attr]

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).exception()


@functools.lru_cache(64)
def is_accepted(types: Types, settings: Settings, for_tpu: bool) -> bool:
    try:
        _exported(types, settings, for_tpu)
    except RefusedError as error:
        warnings.warn(
            f"the compiler refused splash attention, so the tiled attention runs instead: {error}", stacklevel=1
        )
        return False
    return True


def _both(inputs: list[Tensor], settings: list[int]) -> tuple[Exported, Exported]:
    return _exported(jax_export.types_of(inputs), Settings(bool(settings[0]), *settings[1:]), jax_export.is_for_tpu())


@torch.library.custom_op("systolic::splash", mutates_args=())
def splash(inputs: list[Tensor], settings: list[int]) -> list[Tensor]:
    """`inputs` are the scaled query, the key and the value. The first result is the output."""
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


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings = inputs[1]
    ctx.save_for_backward(*inputs[0], *output[1:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor], None]:
    saved = ctx.saved_tensors
    return _splash_backward([*saved[:3], grads[0], *saved[3:]], ctx.settings), None


splash.register_autograd(_backward, setup_context=_save)
