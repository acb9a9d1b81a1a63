"""A copy-on-write view of all files, kept in a folder, for a system that can mount no overlay.

A path is taken over when it is first changed. From then on it and all below it are what the shadow folder holds at the
same path, or are absent if it holds nothing there. A folder with an entry that was taken over is listed from its
shadow, where empty placeholders stand for the real entries.
"""

import contextlib
import errno
import os
import shutil
import stat

from torch_systolic._sandbox.scratch import is_within

_MOST_LINKS = 40


class Shadow:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._taken: set[str] = set()
        self._changed_folders: set[str] = set()
        # The folders on the way that have proved to be no links.
        self._plain: set[str] = set()

    def seen_as(self, place: str) -> str:
        """The path in the view, of a path on the disk."""
        return (place.removeprefix(self._folder) or "/") if is_within(place, self._folder) else place

    def is_taken(self, path: str) -> bool:
        while path and path not in self._taken:
            path = path.rpartition("/")[0]
        return bool(path)

    def place_of(self, path: str) -> str:
        """The path on the disk, of a path in the view that has no links on its way."""
        return self._folder + path if self.is_taken(path) or path in self._changed_folders else path

    def resolve(self, path: str, follows: bool) -> str:
        """Follows the view's links in an absolute path, and with `follows` its last name too."""
        done, waiting, links = "", self.seen_as(path).split("/")[::-1], 0
        while waiting:
            name = waiting.pop()
            if name in ("", ".", ".."):
                done = done.rpartition("/")[0] if name == ".." else done
                continue
            inner = f"{done}/{name}"
            if inner == "/proc":
                # Its links mean something else to each process.
                return "/".join([inner, *waiting[::-1]])
            if inner not in self._plain and (any(waiting) or follows):
                if os.path.islink(place := self.place_of(inner)):
                    if (links := links + 1) > _MOST_LINKS:
                        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                    target = self.seen_as(os.readlink(place))
                    done = "" if target.startswith("/") else done
                    waiting += target.split("/")[::-1]
                    continue
                if waiting:
                    self._plain.add(inner)
            done = inner
        return done or "/"

    def fill_listing(self, path: str) -> str:
        """Returns the shadow of a real folder, with an entry for each that the view has."""
        self._make_folder(path)
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.path not in self._taken and entry.path != os.path.dirname(self._folder):
                    with contextlib.suppress(FileExistsError):
                        _make_placeholder(entry, self._folder + entry.path)
        return self._folder + path

    def take(self, path: str, with_contents: bool) -> str:
        """Returns where the path now lies. It need not exist, but its folder must."""
        # The call that follows may put a link there.
        self._plain.clear()
        place, parent = self._folder + path, os.path.dirname(path)
        if self.is_taken(path):
            return place
        if not os.path.isdir(parent):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        self._make_folder(parent)
        with contextlib.suppress(FileNotFoundError):
            self._copy(path, place, with_contents)
        self._taken.add(path)
        self._changed_folders.add(parent)
        return place

    def _copy(self, path: str, place: str, with_contents: bool) -> None:
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode):
            self._make_folder(path)
            for name in os.listdir(path):
                self.take(os.path.join(path, name), with_contents)
            return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(place)
        if stat.S_ISLNK(mode) or (with_contents and stat.S_ISREG(mode)):
            shutil.copy2(path, place, follow_symlinks=False)
        else:
            os.mknod(place, stat.S_IFREG | stat.S_IMODE(mode))

    def _make_folder(self, path: str) -> None:
        if not os.path.isdir(place := self._folder + path):
            self._make_folder(os.path.dirname(path))
            os.mkdir(place)
        os.chmod(place, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)


def _make_placeholder(entry: os.DirEntry[str], place: str) -> None:
    if entry.is_symlink():
        os.symlink("placeholder", place)
    elif entry.is_dir():
        os.mkdir(place)
    else:
        os.mknod(place)
