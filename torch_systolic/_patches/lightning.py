"""Gives Lightning's `Trainer` and `Fabric` an accelerator for the device, through their registries.

The code that chooses their defaults knows only the accelerators that they come with, so it is wrapped as well.
"""

import importlib
import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import wrapt

from torch_systolic._host import availability


class TPUAccelerator:
    """A virtual subclass of each `Accelerator`, since Lightning is four packages with one each."""

    def setup(self, trainer: Any) -> None:
        """The device starts with its first tensor, by when a rank has joined its group and knows its chip."""

    def setup_device(self, device: torch.device) -> None:
        if device.index:
            torch.get_device_module("tpu").set_device(device)

    def teardown(self) -> None:
        """The device needs none."""

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return dict(torch.get_device_module("tpu").memory_stats(device))

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        indices = _indices(devices)
        if len(indices) > 1 and indices != list(range(len(indices))):
            raise ValueError(f"devices is {devices!r}; pass a count, and choose the chips with TPU_VISIBLE_CHIPS")
        # The CPU plugin serves any number of processes.
        count = TPUAccelerator.auto_device_count()
        if indices[-1] >= count and (len(indices) == 1 or availability.runs_on_chips()):
            raise ValueError(f"devices is {devices!r}, but this host has {count} tpu devices; pass devices='auto'")
        return indices

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        # A rank's one device is tpu:0.
        return [torch.device("tpu", index if len(devices) == 1 else 0) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        if torch.distributed.is_initialized():
            # This process sees only its own by now.
            return int(os.environ.get("LOCAL_WORLD_SIZE") or torch.distributed.get_world_size())
        return max(int(torch.get_device_module("tpu").device_count()), 1)

    @staticmethod
    def is_available() -> bool:
        """Asked once the accelerator has been chosen, and naming the device works with no chip too."""
        return True

    @staticmethod
    def name() -> str:
        return "tpu"

    @classmethod
    def register_accelerators(cls, registry: Any) -> None:
        registry.register(cls.name(), cls, description=cls.__name__, override=True)


def _indices(devices: int | str | list[int]) -> list[int]:
    """Of a count, -1 for all, or a list. Command lines give these as "2", "-1" and "0,1"."""
    text = "".join(f"{index}," for index in devices) if isinstance(devices, list | tuple) else str(devices).strip()
    if text == "-1":
        return list(range(TPUAccelerator.auto_device_count()))
    parts = [part.strip() for part in text.removesuffix(",").split(",")]
    if not all(part.isdecimal() for part in parts) or ("," not in text and int(text) == 0):
        raise ValueError(f"devices is {devices!r}; pass 'auto', a count from 1 up or a list of indices")
    return [int(part) for part in parts] if "," in text else list(range(int(text)))


class _Names(NamedTuple):
    """What Trainer and Fabric call the same things."""

    connector: str
    registry: str
    device_ids: str
    precision: str
    precision_plugin: str


_TRAINER = _Names(
    "_AcceleratorConnector",
    "AcceleratorRegistry",
    "determine_ddp_device_ids",
    "_precision_flag",
    "_precision_plugin_flag",
)
_FABRIC = _Names(
    "_Connector", "ACCELERATOR_REGISTRY", "_determine_ddp_device_ids", "_precision_input", "_precision_instance"
)


def apply(library: ModuleType) -> None:
    # Where PyTorch/XLA is installed, Lightning's "tpu" is already its.
    if importlib.util.find_spec("torch_xla"):
        return
    is_trainer = library.__name__.endswith(".trainer")
    names = _TRAINER if is_trainer else _FABRIC
    connector = getattr(library, names.connector)
    package = library.__name__.removesuffix(".trainer.trainer" if is_trainer else ".connector")
    accelerators, strategies, plugins = (
        importlib.import_module(f"{package}.{part}") for part in ("accelerators", "strategies", "plugins")
    )
    registry = getattr(accelerators, names.registry)
    single_device, mixed_precision = strategies.SingleDeviceStrategy, plugins.MixedPrecision
    if lacking := [name for name in accelerators.Accelerator.__abstractmethods__ if not hasattr(TPUAccelerator, name)]:
        raise TypeError(f"an accelerator needs {', '.join(lacking)}")

    def choose_strategy(choose: Callable[[], Any], self: Any, *_: Any) -> Any:
        if not isinstance(self.accelerator, TPUAccelerator):
            return choose()
        # The name "tpu" would select PyTorch/XLA's strategies.
        self._accelerator_flag = self.accelerator
        chosen = choose()
        return single_device(device=self._parallel_devices[0]) if isinstance(chosen, single_device) else chosen

    def choose_precision(choose: Callable[[], Any], self: Any, *_: Any) -> Any:
        precision = getattr(self, names.precision)
        is_mixed = precision in ("16-mixed", "bf16-mixed") and getattr(self, names.precision_plugin) is None
        return (
            mixed_precision(precision, "tpu") if is_mixed and isinstance(self.accelerator, TPUAccelerator) else choose()
        )

    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (connector, "_choose_auto_accelerator", _choose_accelerator),
        (connector, "_choose_strategy", choose_strategy),
        (connector, "_check_and_init_precision", choose_precision),
        (strategies.DDPStrategy, names.device_ids, _ddp_device_ids),
    ]
    if is_trainer:
        wrappers.append((library.setup, "_log_device_info", _announcer(library.setup.rank_zero_info)))
    if lacking := [name for owner, name, _ in wrappers if not hasattr(owner, name)]:
        raise AttributeError(f"it has no {', '.join(lacking)}")

    accelerators.Accelerator.register(TPUAccelerator)
    TPUAccelerator.register_accelerators(registry)
    for owner, name, wrapper in wrappers:
        wrapt.wrap_function_wrapper(owner, name, wrapper)


def _choose_accelerator(choose: Callable[[], str], *_: Any) -> str:
    chosen = choose()
    return "tpu" if chosen == "cpu" and availability.is_available() else chosen


def _ddp_device_ids(device_ids: Callable[[], Any], strategy: Any, *_: Any) -> Any:
    """Given any, Lightning would ask for a CUDA stream."""
    return None if strategy.root_device.type == "tpu" else device_ids()


def _announcer(say: Callable[[str], None]) -> Callable[..., None]:
    """Trainer would announce that there is no TPU."""

    def announce(original: Callable[[Any], None], _: None, arguments: tuple[Any], __: Any) -> None:
        (trainer,) = arguments
        if isinstance(trainer.accelerator, TPUAccelerator):
            say(f"Using {trainer.num_devices} tpu devices, through torch-systolic")
        else:
            original(trainer)

    return announce
