"""Gives the device a kernel for `linear_cross_entropy`, which is a Python function and no op."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

# Each gives NotImplemented for what it does not want. The kernels, a higher layer, add theirs.
takers: list[Callable[..., Any]] = []


def apply(functional: ModuleType) -> None:
    if torch.__version__ < "2.13":
        return
    original = functional.linear_cross_entropy

    @functools.wraps(original)
    def linear_cross_entropy(input: Any, linear_weight: Any, target: Any, **options: Any) -> Any:
        tensors = input, linear_weight, target
        if all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.device.type == "tpu" for x in tensors):
            for take in takers:
                if (loss := take(*tensors, **options)) is not NotImplemented:
                    return loss
        return original(*tensors, **options)

    functional.linear_cross_entropy = linear_cross_entropy  # type: ignore[attr-defined]
