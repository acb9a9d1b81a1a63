"""`linear_cross_entropy` without its logits (csrc/ops/nn/linear_cross_entropy.cc)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_systolic._kernels import derivatives
from torch_systolic._kernels.derivatives import Tensors
from torch_systolic._patches import linear_cross_entropy as patch


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _fake_totals(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.size(0), dtype=_wide(x)), x.new_empty(x.size(0), dtype=_wide(x))


def _fake_gradients(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, *_, for_weight = arguments[2:]
    return x.new_empty(x.shape), x.new_empty(weight.shape if for_weight else 0), x.new_empty(weight.size(0))


def _backward(kept: Tensors, grads: Tensors, wanted: Sequence[bool]) -> Tensors:
    of_totals, of_picked = (torch.zeros_like(kept[-1]) if grad is None else grad for grad in grads)
    if derivatives.needs_plain_ops(grads):
        return _gradients_from_all_logits(of_totals, of_picked, *kept[:-1])
    found: Tensors = torch.ops.systolic.logit_totals_backward(of_totals, of_picked, *kept, wanted[1])
    return found


def _gradients_from_all_logits(
    of_totals: Tensor, of_picked: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor
) -> Tensors:
    """The same gradients out of ops that autograd can differentiate any number of times."""
    x, matrix = x.to(_wide(x)), matrix.to(_wide(x))
    logits = x @ matrix.T + (0 if bias is None else bias)
    is_target = target[:, None] == torch.arange(len(matrix), device=x.device)
    of_logits = logits.softmax(1) * of_totals[:, None] + of_picked[:, None].where(is_target, 0)
    return of_logits @ matrix, of_logits.T @ x, of_logits.sum(0)


def install() -> None:
    op = torch.ops.systolic.logit_totals.default
    torch.library.register_fake(op, _fake_totals)
    torch.library.register_fake("systolic::logit_totals_backward", _fake_gradients)
    derivatives.define(op, keep=lambda arguments, results: (*arguments, results[0]), backward=_backward)
    patch.takers.append(linear_cross_entropy)


def linear_cross_entropy(
    x: Tensor,
    matrix: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Any:
    """NotImplemented for what PyTorch's own function serves as well, or has the message for."""
    is_usual = x.dim() == matrix.dim() == 2 and target.shape == x.shape[:1] and target.dtype == torch.int64
    if not is_usual or derivatives.is_transformed():
        return NotImplemented
    if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        return NotImplemented
    classes, result_dtype = matrix.size(0), x.dtype
    if any(one is not None and one.shape != (classes,) for one in (linear_bias, weight)) or x.numel() * classes == 0:
        return NotImplemented
    # One tile would hold all the logits.
    if classes <= 2048 and x.dtype == _wide(x) and options is None:
        return NotImplemented
    if torch.is_autocast_enabled("tpu") and x.dtype != torch.float64:
        x, matrix = (one.to(torch.get_autocast_dtype("tpu")) for one in (x, matrix))
        result_dtype = torch.float32

    bias = None if linear_bias is None else linear_bias.to(x.dtype)
    totals, picked = torch.ops.systolic.logit_totals(x, matrix, bias, target)
    counts = target != (-100 if ignore_index is None else ignore_index)
    by_class = totals.new_ones(classes) if weight is None else weight.to(totals.dtype)
    # The look-up raises for a target that is out of range.
    shares = functional.embedding(target.where(counts, 0), by_class[:, None])[:, 0].where(counts, 0)
    losses = shares * (totals - picked)
    if label_smoothing:
        logit_sums = (x * (by_class[:, None] * matrix).sum(0)).sum(1) + (0 if bias is None else (by_class * bias).sum())
        losses = losses.lerp((totals * by_class.sum() - logit_sums) / classes, label_smoothing)
    losses = losses.where(counts, 0)
    if reduction != "none":
        losses = losses.sum() / (shares.sum() if reduction == "mean" else 1)
    return losses.to(result_dtype)
