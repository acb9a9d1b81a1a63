"""Makes the process group known to PyTorch. torch_systolic.distributed loads when one is made."""

from typing import Any

import torch.distributed as dist

from torch_systolic import _C
from torch_systolic._host import availability
from torch_systolic._host.launch import BACKEND_NAMES


def install() -> None:
    if not dist.is_available():
        return
    for name in BACKEND_NAMES:
        dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu", "cpu"])
    _C.set_availability(availability.is_available)


def _create(options: Any, backend_options: Any) -> Any:
    from torch_systolic.distributed import _creation

    return _creation.create(options)
