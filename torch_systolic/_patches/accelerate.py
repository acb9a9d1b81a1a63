"""Adds the device to Accelerate's closed list. On any other, its ranks would each train alone, with no warning."""

import functools
import sys
import warnings
from types import ModuleType
from typing import Any

import torch

from torch_systolic._host import availability
from torch_systolic._host.launch import BACKEND_NAMES


def apply(state: ModuleType) -> None:
    if state.is_torch_xla_available() and availability.is_available():
        warnings.warn(
            "torch_xla is installed, and Accelerate and Trainer choose it before the tpu device; "
            "set USE_TORCH_XLA=0 or uninstall it",
            stacklevel=1,
        )
    if not torch.distributed.is_available() or hasattr(state.DistributedType, "MULTI_TPU"):
        return
    backends = sys.modules["accelerate.utils.constants"].TORCH_DISTRIBUTED_BACKENDS
    if "tpu" in backends:
        return
    # Its name for plain DDP, whose only tie to CUDA is the choice of device.
    plain_ddp = state.DistributedType.MULTI_GPU
    set_device = state.PartialState.set_device

    @functools.wraps(set_device)
    def set_device_or_tpu(self: Any) -> None:
        if self.device is None and self.backend in BACKEND_NAMES:
            self.device = torch.device("tpu", torch.accelerator.current_device_index())
        set_device(self)

    state.DistributedType._value2member_map_["MULTI_TPU"] = plain_ddp
    backends["tpu"] = BACKEND_NAMES[0]
    state.PartialState.set_device = set_device_or_tpu
