"""What the plugin says of a device, and what is published of its generation."""

import enum
from dataclasses import dataclass
from typing import Any, NoReturn

from torch_systolic import _C
from torch_systolic._host import detection, launch
from torch_systolic.tpu._devices import DeviceLike, index_of, init
from torch_systolic.tpu._memory import mem_get_info


class TpuVersion(enum.Enum):
    """A generation of TPU."""

    V4 = "v4"
    V5E = "v5e"
    V5P = "v5p"
    V6E = "v6e"
    V7 = "tpu7x"
    V8I = "8i"
    V8T = "8t"


@dataclass(frozen=True)
class DeviceProperties:
    # "TPU v6 lite", or "cpu" on XLA's CPU plugin.
    name: str
    platform: str
    total_memory: int
    # PJRT's id, which is unique in a slice but is neither an index nor a rank.
    id: int
    process_index: int
    # The plugin's own, such as a TPU's "coords" and "core_on_chip".
    attributes: dict[str, Any]

    @property
    def version(self) -> TpuVersion | None:
        """None on the CPU plugin, and on v2 and v3."""
        name = chips.generation.name if (chips := self._chips) else None
        return next((version for version in TpuVersion if version.value == name), None)

    @property
    def devices_per_chip(self) -> int:
        return chips.generation.devices_per_chip if (chips := self._chips) else 1

    @property
    def hbm_bytes_per_device(self) -> int:
        """`total_memory`: what the plugin offers, which is a little less than the chip has."""
        return self.total_memory

    @property
    def hbm_bytes_per_chip(self) -> int:
        return self.total_memory * self.devices_per_chip

    @property
    def bf16_flops_per_device(self) -> int:
        """The published peak, in flops a second. It raises AttributeError where we know of none."""
        if not (chips := self._chips) or not chips.generation.bfloat16_flops:
            raise AttributeError(f"no peak flops are known for the device {self.name!r}; use a figure of your own")
        return round(chips.generation.bfloat16_flops)

    @property
    def bf16_flops_per_chip(self) -> int:
        return self.bf16_flops_per_device * self.devices_per_chip

    @property
    def sparse_cores_per_device(self) -> NoReturn:
        """It raises AttributeError."""
        raise AttributeError("torch-systolic does not use SparseCores or describe them; use torch.nn.EmbeddingBag")

    sparse_core_simd_width = sparse_cores_per_device

    def topology(self, world_size: int | None = None) -> tuple[int, ...]:
        """The sizes of the axes that `world_size` of this host's devices form, or all. A fourth counts a chip's."""
        if not (chips := self._chips):
            raise RuntimeError(
                f"the device {self.name!r} is no TPU, and has no topology; test `version` for None first"
            )
        return launch.shape_on_host(chips, world_size)

    @property
    def _chips(self) -> detection.Chips | None:
        return detection.find() if self.platform == "tpu" else None


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    init()
    index = index_of(device)
    attributes = _C.device_attributes(index)
    kind, pjrt_id, process = (attributes.pop(name) for name in ("kind", "id", "process_index"))
    return DeviceProperties(kind, _C.platform(), mem_get_info(index)[1], pjrt_id, process, attributes)


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name
