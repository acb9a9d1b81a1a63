"""Devices, streams and events."""

import contextlib
from typing import Any, Self

import torch

from torch_systolic import _C
from torch_systolic._host import availability
from torch_systolic._runtime import startup

DeviceLike = torch.device | str | int | None


def init() -> None:
    """Loads the plugin. The first use of the device does this by itself."""
    startup.start()


def _lazy_init() -> None:
    """PyTorch calls this even to pin memory or ask for a stream, so the plugin waits for the first tensor."""


def is_initialized() -> bool:
    return _C.is_started() and not _C.is_in_bad_fork()


def _is_in_bad_fork() -> bool:
    return _C.is_in_bad_fork()


def is_available() -> bool:
    """True with a chip, or with `TORCH_TPU_PLATFORM` set. Naming the device works either way.

    Also true in a distributed job that has used the device, since DTensor draws random numbers on no other.
    """
    return availability.is_available() or (_C.is_started() and torch.distributed.is_initialized())


def device_count() -> int:
    """How many devices there are. With no chip and no variable set, 0 until the device is first used."""
    return _C.mesh_device_count() if is_initialized() else availability.expected_device_count()


def named_devices() -> range:
    """The indices that a torch.device can have. A mesh can have more devices than PyTorch can name."""
    return range(_C.device_count() if is_initialized() else device_count())


def current_device() -> int:
    return torch._C._accelerator_getDeviceIndex()


def index_of(device: DeviceLike) -> int:
    if isinstance(device, int):
        return device
    named = torch.device(device or "tpu")
    if named.type != "tpu":
        raise ValueError(f"expected a tpu device but got {named}")
    return current_device() if named.index is None else named.index


def set_device(device: DeviceLike) -> None:
    """Chooses what "tpu" without an index means on this thread. A negative index changes nothing."""
    torch._C._accelerator_setDeviceIndex(index_of(device))


def _exchange_device(index: int) -> int:
    previous = current_device()
    set_device(index)
    return previous


_maybe_exchange_device = _exchange_device


class device:  # noqa: N801  (as torch.cuda.device)
    """Makes a device the current one inside a `with` block."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = -1 if device is None else index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = _exchange_device(self.idx)

    def __exit__(self, *error: object) -> None:
        set_device(self.prev_idx)


class device_of(device):  # noqa: N801  (as torch.cuda.device_of)
    """Makes the device of a tensor or storage the current one inside a `with` block, if it is a tpu device."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else None)


def synchronize(device: DeviceLike = None) -> None:
    """Runs the device's pending work, waits for it, and raises what its checks found."""
    _C.synchronize(index_of(device))


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


class Stream(torch.Stream):
    """A device runs all its work in order, so streams are accepted for the sake of code written for CUDA."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: Any) -> Self:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("tpu", index_of(device)), priority=priority)


class Event(torch.Event):
    """A point in the device's work. Recording one starts that work, and with `enable_timing` waits for it."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Self:
        return super().__new__(cls, "tpu", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess)


def current_stream(device: DeviceLike = None) -> torch.Stream:
    return torch._C._accelerator_getStream(index_of(device))


def default_stream(device: DeviceLike = None) -> torch.Stream:
    current = current_stream(device)
    return torch.Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


def set_stream(stream: torch.Stream) -> None:
    torch._C._accelerator_setStream(stream)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[object]:
    """Makes a stream the current one inside a `with` block."""
    return contextlib.nullcontext() if stream is None else stream
