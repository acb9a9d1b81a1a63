"""The folder that takes a dry run's writes."""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator

_PREFIX = "systolic-dry-run-"
# It appears once the folder is locked.
_MARK = "in-use"


@contextlib.contextmanager
def folder() -> Iterator[str]:
    _remove_abandoned()
    path = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
    with _opened(path) as descriptor:
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                os.mkdir(os.path.join(path, _MARK))
            yield path
        finally:
            _remove(path)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _remove_abandoned() -> None:
    """A run removes its own folder however it ends, unless all of its processes are killed at once."""
    for mark in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*", _MARK)):
        with contextlib.suppress(OSError), _opened(path := os.path.dirname(mark)) as descriptor:
            if os.fstat(descriptor).st_uid == os.geteuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove(path: str) -> None:
    """An overlay leaves folders that their owner may not enter. Links lead to real files, so none is followed."""
    for parent, names, _ in os.walk(path):
        for inner in (os.path.join(parent, name) for name in names):
            if not os.path.islink(inner):
                with contextlib.suppress(OSError):
                    os.chmod(inner, 0o700)
    shutil.rmtree(path, ignore_errors=True)
