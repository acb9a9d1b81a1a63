"""Has `save_file` and `save_model` drop what they would write over a real file in a dry run."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from torch_systolic._patches.dry_run import files


def apply(library: ModuleType) -> None:
    parameters = list(inspect.signature(library.serialize_file).parameters)
    if parameters[1:2] != ["filename"]:
        raise TypeError(f"serialize_file takes {', '.join(parameters)}")
    wrapt.wrap_function_wrapper(library, "serialize_file", _serialize)


def _serialize(serialize: Callable[..., Any], _: None, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    guard, filename = files.guard, arguments[1] if len(arguments) > 1 else options["filename"]
    return None if guard is not None and guard.drops_save(filename) else serialize(*arguments, **options)
