"""Lets transformers use `flex_attention`, which it refuses wherever the accelerator is a TPU."""

import functools
from types import ModuleType

import torch

from torch_systolic._patches._rebinding import rebind


def apply(import_utils: ModuleType) -> None:
    original = import_utils.is_torch_flex_attn_available

    @functools.wraps(original)
    def is_torch_flex_attn_available() -> bool:
        return bool(original() or torch.get_device_module("tpu").is_available())

    rebind(original, is_torch_flex_attn_available)
