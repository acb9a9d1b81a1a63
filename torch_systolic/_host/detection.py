"""Finds the host's TPU chips in sysfs. It opens no device and makes no network call."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

from torch_systolic._host.generations import GENERATIONS, Generation

ROOT = Path("/")
_GOOGLE = 0x1AE0
_BY_PCI_DEVICE = {generation.pci_device: generation for generation in GENERATIONS}


class Chips(NamedTuple):
    generation: Generation
    # Both count PCI entries.
    on_bus: int
    # A container sees all of its host's bus, but only the device files that it was given.
    usable: int

    def __str__(self) -> str:
        generation = self.generation
        chips = math.ceil(self.on_bus * generation.devices_per_entry / generation.devices_per_chip)
        return f"{chips} x TPU {generation.name}"


def find() -> Chips | None:
    return _find_under(ROOT)


def has_huge_pages() -> bool:
    return "[always]" in _read(ROOT / "sys/kernel/mm/transparent_hugepage/enabled")


@functools.cache
def _find_under(root: Path) -> Chips | None:
    found = {
        entry: generation
        for entry in sorted(root.glob("sys/bus/pci/devices/*"))
        if _number(entry / "vendor") == _GOOGLE and (generation := _BY_PCI_DEVICE.get(_number(entry / "device")))
    }
    if not found:
        return None
    # Older chips have a driver of their own, and newer ones go through VFIO.
    own_files = len(list(root.glob("dev/accel[0-9]*")))
    usable = min(own_files, len(found)) or sum(_has_vfio_file(root, entry) for entry in found)
    return Chips(next(iter(found.values())), len(found), usable)


def _has_vfio_file(root: Path, entry: Path) -> bool:
    try:
        return (root / "dev/vfio" / (entry / "iommu_group").readlink().name).exists()
    except OSError:
        return False


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int:
    try:
        return int(_read(path), 16)
    except ValueError:
        return -1
