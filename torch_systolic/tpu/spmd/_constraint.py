"""The op that gives a sharded copy of a tensor, with the rules that tracers and `torch.func` need of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_systolic._kernels import derivatives
from torch_systolic.tpu.spmd._mesh import Splits

_op = torch.ops.systolic.constraint.default


def constrained(tensor: Tensor, mesh: int, splits: Splits) -> Tensor:
    result: Tensor = _op(tensor, mesh, [number for pair in splits for number in pair])
    return result


def _derivative(how: Sequence[Any], given: Sequence[Any], *_: object) -> list[Tensor]:
    """A gradient or a tangent is sharded like its tensor."""
    mesh, *splits = how
    return [_op(given[0], mesh, splits) if given[0].layout == torch.strided else given[0]]


def _batched(_info: object, dims: tuple[Any, ...], x: Tensor, mesh: int, splits: list[int]) -> tuple[Tensor, int]:
    pairs = zip(splits[::2], splits[1::2], strict=True)
    return constrained(x.movedim(dims[0], 0), mesh, [(dimension + 1, axis) for dimension, axis in pairs]), 0


derivatives.define(_op, keep=lambda arguments, _: arguments[1:], backward=_derivative, tangents=_derivative)
torch.library.register_fake(_op, lambda x, *_: x.new_empty(x.shape))
torch.library.register_vmap(_op, _batched)
