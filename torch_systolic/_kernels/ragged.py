"""The derivatives of systolic::ragged_dot, which takes [rows, k] and [groups, k, n], or [k, rows] and [rows, n]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_systolic._kernels import derivatives
from torch_systolic._kernels.derivatives import Tensors


def _fake(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((a.size(0), b.size(2)) if b.dim() == 3 else (ends.size(0), a.size(0), b.size(1)))


def _backward(operands: Tensors, grads: Tensors, _wanted: Sequence[bool]) -> Tensors:
    (a, b, ends), (grad,), product = operands, grads, torch.ops.systolic.ragged_dot
    of_a = product(grad, b.mT, ends) if b.dim() == 3 else product(b, grad.mT, ends).T
    return of_a, product(a.T, grad, ends)


def _tangents(operands: Tensors, tangents: Tensors) -> Tensors:
    a, b, ends = operands
    pairs = (tangents[0], b), (a, tangents[1])
    return [sum(torch.ops.systolic.ragged_dot(x, y, ends) for x, y in pairs if x is not None and y is not None)]


def install() -> None:
    op = torch.ops.systolic.ragged_dot.default
    torch.library.register_fake(op, _fake)
    derivatives.define(op, keep=lambda operands, _: operands, backward=_backward, tangents=_tangents)
