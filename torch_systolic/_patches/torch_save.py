"""Keeps `torch.save` from destroying the last checkpoint when the device has an error to raise.

PyTorch opens the file, pickles the object, and only then writes. Pickling is where each storage on the device is
checked, so the file is opened at the first write instead. https://github.com/pytorch/pytorch/pull/187270 describes the
fault, which both of its formats have.
"""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt

from torch_systolic import _C


def apply(serialization: ModuleType) -> None:
    _ = serialization._open_zipfile_writer, serialization._open_file_like
    wrapt.wrap_function_wrapper(serialization, "_open_zipfile_writer", _open_late)
    wrapt.wrap_function_wrapper(serialization, "_open_file_like", _open_at_flush)


def _is_in_use() -> bool:
    return _C.is_started() and not _C.is_in_bad_fork()


def _open_late(open_writer: Callable[..., Any], _: None, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    opening = functools.partial(open_writer, *arguments, **options)
    return _opened_late(_LateWriter, opening) if _is_in_use() else opening()


@contextlib.contextmanager
def _opened_late(kind: type["_LateWriter"], opening: Callable[[], Any]) -> Iterator["_LateWriter"]:
    with contextlib.ExitStack() as opened:
        yield kind(functools.cache(lambda: opened.enter_context(opening())))


class _LateWriter:
    def __init__(self, writer: Callable[[], Any]) -> None:
        self._writer = writer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer(), name)


def _open_at_flush(open_file: Callable[..., Any], _: None, arguments: tuple[Any, ...], options: Any) -> Any:
    """The format from before PyTorch 1.6 writes as it pickles, and flushes before it writes the storages."""
    opening = functools.partial(open_file, *arguments, **options)
    is_save = arguments[1:] == ("wb",) and isinstance(arguments[0], str | os.PathLike)
    return _opened_late(_LateFile, opening) if is_save and _is_in_use() else opening()


class _LateFile(_LateWriter):
    def __init__(self, writer: Callable[[], Any]) -> None:
        super().__init__(writer)
        self._held: io.BytesIO | None = io.BytesIO()

    def write(self, data: bytes) -> int:
        return (self._held or self._writer()).write(data)

    def flush(self) -> None:
        if self._held:
            self._writer().write(self._held.getbuffer())
        self._held = None
        self._writer().flush()
