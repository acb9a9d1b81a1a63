"""`torch.tpu.ops`: ops that PyTorch lacks, under TorchTPU's names."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_systolic import _C
from torch_systolic._kernels import derivatives, flash
from torch_systolic._kernels.derivatives import Tensors
from torch_systolic.tpu._collectives import all_gather_dim, ragged_all_to_all, reduce_scatter_dim

__all__ = [
    "all_gather_dim",
    "optimization_barrier",
    "ragged_all_to_all",
    "ragged_dot",
    "ragged_dot_weight_grad",
    "reduce_scatter_dim",
    "splash_sdpa",
]


def _group_ends(group_sizes: Tensor) -> Tensor:
    if group_sizes.dim() != 1 or group_sizes.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"group_sizes is {group_sizes.dtype} of the sizes {list(group_sizes.shape)}; pass a vector of integers"
        )
    return group_sizes.cumsum(0).clamp(-1, 2**31 - 1).int()


def ragged_dot(lhs: Tensor, rhs: Tensor, group_sizes: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiplies each group of consecutive rows of `lhs`, [rows, k], by its own matrix of `rhs`, [groups, k, n].

    Rows after the last group give zeros. The sizes are data, so new ones compile nothing.
    """
    if lhs.dim() != 2 or rhs.dim() != 3 or lhs.size(1) != rhs.size(1) or group_sizes.shape[:1] != rhs.shape[:1]:
        sizes = [list(x.shape) for x in (lhs, rhs, group_sizes)]
        raise ValueError(f"ragged_dot got the sizes {sizes}; pass [rows, k], [groups, k, n] and [groups]")
    result: Tensor = torch.ops.systolic.ragged_dot(lhs, rhs, _group_ends(group_sizes).to(lhs.device))
    return result if out is None else out.resize_(result.shape).copy_(result)


def ragged_dot_weight_grad(lhs: Tensor, grad_output: Tensor, group_sizes: Tensor) -> Tensor:
    """The gradient of `ragged_dot`'s matrices, [groups, k, n], from `lhs` and that of its result, [rows, n]."""
    if lhs.dim() != 2 or grad_output.dim() != 2 or lhs.size(0) != grad_output.size(0):
        sizes = [list(x.shape) for x in (lhs, grad_output)]
        raise ValueError(f"ragged_dot_weight_grad got the sizes {sizes}; pass [rows, k] and [rows, n]")
    result: Tensor = torch.ops.systolic.ragged_dot(lhs.T, grad_output, _group_ends(group_sizes).to(lhs.device))
    return result


@torch.library.custom_op("systolic::barrier", mutates_args=())
def _barrier(tensors: list[Tensor]) -> list[Tensor]:
    return _C.behind_barrier(*(tensor.clone() for tensor in tensors))


def _behind_barrier(_kept: Tensors, derived: Tensors, *_: Any) -> Tensors:
    """The gradients, or the tangents, get a barrier of their own."""
    held = iter(_barrier([x for x in derived if x is not None]))
    return [None if x is None else next(held) for x in derived]


_barrier.register_fake(lambda tensors: [tensor.clone() for tensor in tensors])
_barrier.register_vmap(lambda _, axes, tensors: (_barrier(tensors), axes[0]))
derivatives.define(torch.ops.systolic.barrier.default, backward=_behind_barrier, tangents=_behind_barrier)


def optimization_barrier(inputs: Sequence[Tensor] | Tensor) -> Any:
    """Equal tensors, but XLA starts no work on one before all are ready, and shares none between the two sides."""
    if isinstance(inputs, Tensor):
        return optimization_barrier([inputs])[0]
    if strays := [str(tensor.device) for tensor in inputs if tensor.device.type != "tpu"]:
        raise ValueError(f'optimization_barrier got a tensor on {strays[0]}; use .to("tpu")')
    return _barrier(list(inputs)) if inputs else []


def splash_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: int | None = None,
    enable_gqa: bool = False,
    block_q: int = 512,
    block_kv: int = 512,
) -> Tensor:
    """Attention by JAX's splash kernel, on [batch, heads, length, width]. It needs the extra `pallas`.

    Lengths and blocks must be multiples of 128. A block is shortened to one that divides its length. With
    `local_window_size`, a query sees its own key and so many before it, and as many after it unless it is causal.
    """
    if (fault := flash.misfit(q, k, v, enable_gqa)) is not None:
        raise ValueError(f"splash_sdpa: {fault}")
    for name, block in (("block_q", block_q), ("block_kv", block_kv)):
        if block <= 0 or block % flash.LANES:
            raise ValueError(f"splash_sdpa: {name} is {block}; give a multiple of {flash.LANES}")
    if local_window_size is not None and local_window_size < 0:
        raise ValueError(f"splash_sdpa: local_window_size is {local_window_size}; give 0 or more, or None")
    scale = 1 / math.sqrt(q.size(-1)) if scale is None else scale
    return flash.splash_or_tiled(q, k, v, scale, is_causal, local_window_size, block_q, block_kv)
