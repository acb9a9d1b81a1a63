"""Keeps a dry run from replacing a real checkpoint, and from removing any real file.

The patches of the usual writers ask here, and drop a save that would replace one. Whatever else Python is about to do
to such a file is refused from an audit hook, which can stop an operation but not redirect it.
"""

import contextlib
import functools
import os
import stat
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

# A zip archive, and a pickle of protocols 2 to 5.
_MAGIC = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_SUFFIXES = (".safetensors", ".distcp", ".pt", ".pth", ".ckpt")
_WRITING = os.O_WRONLY | os.O_RDWR
_NO_FOLDER = -1


class RealFileError(PermissionError):
    """A dry run was about to destroy a file."""


class Guard:
    def __init__(self, scratch: str) -> None:
        self.scratch = scratch
        # By the clock that dates files, which is coarser than Python's.
        self._began = os.stat(scratch).st_mtime_ns
        # Dates would not do for checkpoints, since a real job may be saving its own meanwhile.
        self._written: set[str] = set()

    def is_real_checkpoint(self, path: str) -> bool:
        return path not in self._written and _is_checkpoint(path)

    def drops_save(self, name: Any) -> bool:
        """For a writer that opens its file in native code. If not, the file becomes the dry run's own."""
        path = os.path.realpath(os.fsdecode(name))
        if path in self._written or not _has_contents(path):
            self._written.add(path)
            return False
        warn_of_dropped_save(path)
        return True

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.remove":
            if self._is_real(path := _entry(*arguments)):
                raise _refusal("remove", path)
        elif event == "os.rename":
            source, target = _entry(*arguments[0::2]), _entry(*arguments[1::2])
            if self.is_real_checkpoint(source):
                raise _refusal("move", source)
            if self.is_real_checkpoint(target) or (_is_checkpoint(source) and self._is_real(target)):
                raise _refusal("replace", target)
            self._written.add(target)
        elif not isinstance(arguments[0], int) and (event == "os.truncate" or arguments[2] & _WRITING):
            path = os.path.realpath(os.fsdecode(arguments[0]))
            if self.is_real_checkpoint(path):
                raise _refusal("overwrite", path)
            if not _has_contents(path):
                self._written.add(path)

    def _is_real(self, path: str) -> bool:
        is_older = path not in self._written and _has_contents(path) and os.lstat(path).st_mtime_ns < self._began
        return is_older or self.is_real_checkpoint(path)


# None outside a dry run.
guard: Guard | None = None


@contextlib.contextmanager
def protected() -> Iterator[None]:
    global guard
    _install_audit_hook()
    outer = guard
    with tempfile.TemporaryDirectory(prefix="systolic-dry-run-", ignore_cleanup_errors=True) as scratch:
        guard = outer or Guard(scratch)
        try:
            yield
        finally:
            guard = outer


def warn_of_dropped_save(path: object) -> None:
    warnings.warn(f"a dry run's large tensors are zeros, so it saves nothing over {path}", stacklevel=1)


@functools.cache
def _install_audit_hook() -> None:
    """Python has no way to remove one."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (current := guard) is not None and event in ("open", "os.truncate", "os.remove", "os.rename"):
            current.audit(event, arguments)

    sys.addaudithook(hook)


def _entry(name: Any, folder_descriptor: int) -> str:
    """The path of a folder's entry, which may be a link."""
    folder = "" if folder_descriptor == _NO_FOLDER else f"/proc/self/fd/{folder_descriptor}"
    parent, last = os.path.split(os.path.join(folder, os.fsdecode(name)))
    return os.path.join(os.path.realpath(parent), last)


def _is_checkpoint(path: str) -> bool:
    if not _has_contents(path):
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(10)
    except OSError:
        return True
    # The header of safetensors is JSON, after its size.
    return path.endswith(_SUFFIXES) or start.startswith(_MAGIC) or start[4:] == b'\0\0\0\0{"'


def _has_contents(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size > 0


def _refusal(verb: str, path: str) -> RealFileError:
    return RealFileError(f"a dry run does not {verb} {path}, which is a real file; give the script another folder")
