"""Has `torch.optim.Adafactor` keep its two norms on the device. Reading them takes two launches a parameter."""

import functools
import inspect
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_LISTS = ["params", "grads", "row_vars", "col_vars", "variances", "state_steps"]
_SETTINGS = ["d", "lr", "beta2_decay", "weight_decay", "eps1", "eps2", "maximize"]


def apply(library: ModuleType) -> None:
    original = library.adafactor
    signature = inspect.signature(original)
    if unknown := set(signature.parameters) ^ {
        *_LISTS,
        *_SETTINGS,
        "foreach",
        "grad_scale",
        "found_inf",
        "has_complex",
    }:
        raise TypeError(f"adafactor differs in {', '.join(sorted(unknown))}")

    @functools.wraps(original)
    def adafactor(params: list[Tensor], *lists: Any, **options: Any) -> None:
        is_ours = all(type(x) in (Tensor, torch.nn.Parameter) and x.device.type == "tpu" for x in params)
        if not is_ours or len(lists) != len(_LISTS) - 1 or options.get("grad_scale") is not None:
            return original(params, *lists, **options)  # type: ignore[no-any-return]
        for state in zip(params, *lists, strict=True):
            _update(*state, **{name: options[name] for name in _SETTINGS})
        return None

    library.adafactor = adafactor  # type: ignore[attr-defined]


def _rms(x: Tensor, least: float, scale: float = 1) -> Tensor:
    """Python's `max` ignores a NaN that comes second, and so does this."""
    rms: Tensor = x.norm(2).to(torch.promote_types(x.dtype, torch.float32)) / (x.numel() ** 0.5 * scale)
    return rms.nan_to_num(least, math.inf).clamp(min=least)


def _update(
    weight: Tensor,
    grad: Tensor,
    rows: Tensor,
    columns: Tensor,
    squares: Tensor,
    step: Tensor,
    *,
    d: float,
    lr: float | Tensor,
    beta2_decay: float,
    weight_decay: float,
    eps1: float | None,
    eps2: float,
    maximize: bool,
) -> None:
    """Algorithm 4 of Shazeer and Stern's paper, with PyTorch's weight decay and floors."""
    floor = torch.finfo(weight.dtype).eps if eps1 is None else eps1
    count, rate = step.add_(1).item(), float(lr)
    step_size = _rms(weight, eps2) * min(rate, count**-0.5)
    if weight_decay:
        weight.mul_(1 - rate * weight_decay)
    if grad.dim() > 1:
        for average, axis in (rows, -1), (columns, -2):
            average.lerp_(grad.norm(dim=axis, keepdim=True).square() / grad.size(axis), count**beta2_decay)
        variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
    else:
        variance = squares.lerp_(grad * grad, count**beta2_decay)
    direction = variance.clamp(min=floor * floor).rsqrt() * grad
    scale = step_size / _rms(direction, 1, d)
    weight.add_(direction.to(scale.dtype) * (scale if maximize else -scale))
