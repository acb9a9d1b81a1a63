"""Has transformers' `pipeline()` take the device, which its closed list of accelerators lacks."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch

from torch_systolic._host import availability


def apply(base: ModuleType) -> None:
    initialise = base.Pipeline.__init__
    signature = inspect.signature(initialise)
    if not {"self", "model", "device"} <= signature.parameters.keys():
        raise TypeError(f"Pipeline takes {', '.join(signature.parameters)}")

    @functools.wraps(initialise)
    def initialise_on_device(*arguments: Any, **options: Any) -> None:
        call = signature.bind(*arguments, **options)
        pipeline, model, device = call.arguments["self"], call.arguments["model"], call.arguments.get("device")
        device_map = getattr(model, "hf_device_map", None)
        if device_map is None and (chosen := _choice(model, device)):
            call.arguments["device"] = chosen
        initialise(*call.args, **call.kwargs)
        # A model that Accelerate has placed takes no `device`. Its inputs go to the first in its map.
        if device_map and (chosen := _choice(model, next(iter(device_map.values())))):
            pipeline.device = chosen

    base.Pipeline.__init__ = initialise_on_device


def _choice(model: Any, device: object) -> torch.device | None:
    """What no device, or the number of one, stands for. None leaves the choice to the library."""
    current: torch.device | None = getattr(model, "device", None)
    if device is None and current is not None and current.type == "tpu":
        return current
    index = 0 if device is None else device
    if isinstance(index, int) and index >= 0 and availability.is_available() and not torch.cuda.is_available():
        return torch.device("tpu", index)
    return None
