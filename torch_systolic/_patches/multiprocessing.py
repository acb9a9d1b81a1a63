"""Says what to do when a tensor on the device is sent to another process. PyTorch would take it for one on the CPU."""

from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

import torch


def apply(reductions: ModuleType) -> None:
    share = reductions.reduce_storage

    def share_unless_on_device(storage: torch.UntypedStorage) -> Any:
        if storage.device.type == "tpu":
            raise RuntimeError(
                f"a tensor on {storage.device} cannot be sent to another process, since a device's memory is not "
                'shared. Send `tensor.cpu()`, and move it with `.to("tpu")` there'
            )
        return share(storage)

    ForkingPickler.register(torch.UntypedStorage, share_unless_on_device)
