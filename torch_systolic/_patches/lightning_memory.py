"""Has Lightning's batch size finder back off when the device is out of memory. It knows only CUDA's and the CPU's."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt


def apply(batch_size_scaling: ModuleType) -> None:
    wrapt.wrap_function_wrapper(batch_size_scaling, "is_oom_error", _is_out_of_memory)


def _is_out_of_memory(original: Callable[[Exception], bool], _: None, arguments: tuple[Exception], __: Any) -> bool:
    (error,) = arguments
    return original(error) or (isinstance(error, torch.OutOfMemoryError) and "tpu:" in str(error))
