"""Has Sentence Transformers take the device where it would otherwise settle for the CPU."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from torch_systolic._host import availability
from torch_systolic._patches._rebinding import rebind


def apply(library: ModuleType) -> None:
    if library.__name__.endswith(".environment"):
        rebind(library.get_device_name, wrapt.FunctionWrapper(library.get_device_name, _device_before_cpu))
    else:
        encoder = library.SparseEncoder
        encoder.get_device_name = wrapt.FunctionWrapper(encoder.get_device_name, _cpu_before_device)


def _device_before_cpu(choose: Callable[[], str], *_: Any) -> str:
    chosen = choose()
    return "tpu" if chosen == "cpu" and availability.is_available() else chosen


def _cpu_before_device(choose: Callable[[], str], *_: Any) -> str:
    """For `SparseEncoder`, which makes sparse tensors. The device refuses those."""
    chosen = choose()
    return "cpu" if chosen == "tpu" else chosen
