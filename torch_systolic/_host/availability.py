"""Which devices this process will have, as far as that is known before a plugin is loaded."""

import os

from torch_systolic import _C
from torch_systolic._host import detection, environment, libtpu

# PyTorch keeps a device's index in a signed byte.
_MOST_DEVICES = 127
# PyTorch cannot name the others, but a mesh can hold them.
_MOST_MESH_DEVICES = 1024

_local_rank: int | None = None


def is_available() -> bool:
    """Whether programs that take any accelerator they can find should take this one."""
    chips = detection.find()
    return environment.text("TORCH_TPU_PLATFORM") is not None or (chips is not None and chips.usable > 0)


def runs_on_chips() -> bool:
    """Whether libtpu is, or will be, the plugin."""
    platform = environment.text("TORCH_TPU_PLATFORM")
    return platform == "tpu" or (platform is None and detection.find() is not None)


def torchrun_number(name: str) -> int:
    """0 outside torchrun. Other launchers write such things as -1."""
    value = (environment.text(name) or "").strip()
    is_possible = value.isdecimal() and (int(value) <= _MOST_DEVICES or not name.startswith("LOCAL_"))
    return int(value) if is_possible else 0


def answer_to_local_rank(index: int) -> None:
    """Makes tpu:`index` another name for this process's one device, as scripts written for CUDA expect."""
    global _local_rank
    _local_rank = index
    _C.set_local_rank(index)
    # DDP would look a stream up by that index, in a list with one entry for each device.
    os.environ.setdefault("PYTORCH_DDP_USE_SIDE_STREAM", "0")


def real_index(index: int) -> int:
    """The device that tpu:`index` means, also before the plugin is loaded: 0 if it is the local rank."""
    if index != (torchrun_number("LOCAL_RANK") if _local_rank is None else _local_rank):
        return index
    if _C.is_started():
        return 0 if _C.is_in_bad_fork() or _C.device_count() == 1 else index
    # On chips a rank will take one device.
    return 0 if runs_on_chips() or cpu_device_count() == 1 else index


def expected_device_count() -> int:
    """The count before the plugin is loaded."""
    if environment.text("TORCH_TPU_PLATFORM") in (None, "tpu") and (chips := detection.find()):
        return libtpu.visible_entries(chips) * chips.generation.devices_per_entry
    if not (is_available() or environment.text("TORCH_TPU_CPU_DEVICES")):
        return 0
    # As on a host with chips, so that PyTorch takes tpu:LOCAL_RANK as a `device_id`.
    return max(min(cpu_device_count(), _MOST_DEVICES), torchrun_number("LOCAL_WORLD_SIZE"))


def cpu_device_count() -> int:
    return environment.integer("TORCH_TPU_CPU_DEVICES", default=1, least=1, most=_MOST_MESH_DEVICES)
