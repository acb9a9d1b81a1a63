"""Which of a dry run's files outlast it: new ones in a cache folder that hold exactly what a server sent.

No folder can be trusted as a whole, since libraries keep what they compute beside what they download.
"""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE")


def cache_folders() -> list[str]:
    named = [os.environ.get(name) for name in (*_CACHE_VARIABLES, "TORCH_HOME")]
    return sorted({os.path.realpath(os.path.expanduser(path)) for path in ("~/.cache", *named) if path})


class Downloads:
    def __init__(self) -> None:
        # SHA-256 digests, by size.
        self._sent: dict[int, set[bytes]] = {}

    def add(self, size: int, digest: bytes) -> None:
        if size:
            self._sent.setdefault(size, set()).add(digest)

    def copy_out(self, written: str, real: str) -> None:
        """Moves the downloads under `written` to the same places under `real`, where nothing is there yet."""
        for path in _links_last(_entries([written])) if self._sent else ():
            target = os.path.join(real, os.path.relpath(path, written))
            with contextlib.suppress(OSError):
                if not os.path.lexists(target) and self._is_kept(path, target):
                    os.makedirs(os.path.dirname(target), exist_ok=True)
                    os.rename(shutil.move(path, f"{target}.{os.getpid()}.part"), target)

    def remove_others(self, made: Iterable[str]) -> None:
        """Deletes all but the downloads from files and folders that the run made in a cache."""
        for path in _links_last(_entries(made)):
            with contextlib.suppress(OSError):
                if _is_folder(path):
                    os.rmdir(path)
                elif not self._is_kept(path, path):
                    os.unlink(path)

    def _is_kept(self, path: str, place: str) -> bool:
        """The Hub's cache names its files through links, which are kept if they lead to a file of such a size."""
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            target = os.path.normpath(os.path.join(os.path.dirname(place), os.readlink(path)))
            return os.path.isfile(target) and os.path.getsize(target) in self._sent
        if not stat.S_ISREG(status.st_mode) or status.st_size not in self._sent:
            return False
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest() in self._sent[status.st_size]


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _entries(roots: Iterable[str]) -> Iterator[str]:
    for root in roots:
        for parent, folders, files in os.walk(root) if _is_folder(root) else ():
            yield from (os.path.join(parent, name) for name in (*files, *folders))
        yield root


def _links_last(paths: Iterable[str]) -> list[str]:
    """Files, then links to files, then links to those, and at last folders from the deepest up."""

    def rank(path: str) -> tuple[bool, int, int]:
        hops, place = 0, path
        while os.path.islink(place) and hops < 8:
            hops, place = hops + 1, os.path.join(os.path.dirname(place), os.readlink(place))
        return _is_folder(path), hops, -len(path)

    return sorted(set(paths), key=rank)
