"""Has `generate_batch` size its cache from the device's memory. A TPU host has far more memory of its own."""

import functools
from types import ModuleType
from typing import Any

import torch

from torch_systolic._host import availability


def apply(continuous_api: ModuleType) -> None:
    original = continuous_api.get_device_and_memory_breakdown

    @functools.wraps(original)
    def get_device_and_memory_breakdown() -> Any:
        breakdown = original()
        if breakdown[0].type != "cpu" or not availability.is_available():
            return breakdown
        torch.accelerator.synchronize()
        free, total = torch.accelerator.get_memory_info()
        return torch.device("tpu"), total, total - free, total - free

    vars(continuous_api)["get_device_and_memory_breakdown"] = get_device_and_memory_breakdown
