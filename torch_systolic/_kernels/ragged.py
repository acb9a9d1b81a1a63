"""The gradients of systolic::ragged_dot, which takes [rows, k] and [groups, k, n], or [k, rows] and [rows, n]."""

from typing import Any

import torch
from torch import Tensor


def _fake(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((a.size(0), b.size(2)) if b.dim() == 3 else (ends.size(0), a.size(0), b.size(1)))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b, ends = ctx.saved_tensors
    product = torch.ops.systolic.ragged_dot
    of_a = product(grad, b.mT, ends) if b.dim() == 3 else product(b, grad.mT, ends).T
    return of_a, product(a.T, grad, ends), None


def install() -> None:
    torch.library.register_fake("systolic::ragged_dot", _fake)
    torch.library.register_autograd("systolic::ragged_dot", _backward, setup_context=_save)
