"""Has `torch.save` drop what it would write over a real file in a dry run. Its tensors are still read."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from torch_systolic._patches.dry_run import files


def apply(serialization: ModuleType) -> None:
    wrapt.wrap_function_wrapper(serialization, "_open_zipfile_writer", _open)


def _open(open_writer: Callable[..., Any], _: None, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    guard, (target,) = files.guard, (*arguments, *options.values())
    is_dropped = guard is not None and isinstance(target, str | os.PathLike) and guard.drops_save(target)
    return open_writer(_Sink() if is_dropped else target)


class _Sink:
    def write(self, data: memoryview) -> int:
        return len(data)

    def flush(self) -> None:
        """Nothing is kept."""
