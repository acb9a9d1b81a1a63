"""`torch.amp` with the device filled in, for code that was written for `torch.cuda.amp`."""

from collections.abc import Callable
from typing import Any

import torch

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


def autocast(
    enabled: bool = True, dtype: torch.dtype | None = None, cache_enabled: bool | None = None
) -> torch.amp.autocast_mode.autocast:
    """`torch.autocast("tpu", ...)`. The default dtype is bfloat16, which needs no scaler."""
    return torch.autocast("tpu", dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


class GradScaler(torch.amp.grad_scaler.GradScaler):
    """`torch.amp.GradScaler("tpu", ...)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("tpu", *args, **kwargs)


def custom_fwd(fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None) -> Any:
    """`torch.amp.custom_fwd(device_type="tpu")`."""
    return torch.amp.autocast_mode.custom_fwd(fwd, device_type="tpu", cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    """`torch.amp.custom_bwd(device_type="tpu")`."""
    return torch.amp.autocast_mode.custom_bwd(bwd, device_type="tpu")
