"""Lets `torch.load` restore storages onto the device, and has `torch.save` check those that it is given."""

import torch

from torch_systolic import _C

# Just ahead of PyTorch's own entry for outside devices.
_DESERIALIZER_PRIORITY = 22.5


def install() -> None:
    torch.serialization.register_package(_DESERIALIZER_PRIORITY, _check_storage, _restore_storage)  # type: ignore[arg-type]


def _check_storage(storage: torch.types.Storage | torch.TypedStorage | torch.UntypedStorage) -> None:
    """Raises what reading it would, while the object is still being pickled. PyTorch's own tag serves."""
    if isinstance(storage, torch.UntypedStorage) and storage.device.type == "tpu" and storage.nbytes():
        _C.check_readable(storage.data_ptr())


def _restore_storage(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """PyTorch refuses to load onto a device that is not `is_available()`, but naming the device always works."""
    if location.partition(":")[0] != "tpu":
        return None
    if _C.parks_loads() and storage.nbytes():
        # A mesh's checkpoint may fit no single device, so it stays on the host until each part's place is known.
        parked = torch.UntypedStorage(storage.nbytes(), device=torch.device(location))
        _C.park_storage(parked, storage.cpu())
        return parked
    restored: torch.UntypedStorage = storage.to(device=torch.device(location))
    return restored
