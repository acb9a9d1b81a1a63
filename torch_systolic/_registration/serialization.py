"""Lets `torch.load` restore storages onto the device."""

import torch

# Just ahead of PyTorch's own entry for outside devices.
_DESERIALIZER_PRIORITY = 22.5


def install() -> None:
    torch.serialization.register_package(_DESERIALIZER_PRIORITY, _no_tag, _restore_storage)  # type: ignore[arg-type]


def _no_tag(storage: torch.types.Storage | torch.TypedStorage | torch.UntypedStorage) -> None:
    """PyTorch's own tag serves."""


def _restore_storage(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """PyTorch refuses to load onto a device that is not `is_available()`, but naming the device always works."""
    if location.partition(":")[0] != "tpu":
        return None
    restored: torch.UntypedStorage = storage.to(device=torch.device(location))
    return restored
