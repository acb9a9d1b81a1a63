"""Gives this process a copy-on-write view of every file, and a network with nothing but its own loopback.

Root lays one overlay on each mount. Anyone else needs a user namespace, in which Linux has three more rules:

- A folder with a mount below it cannot be overlaid. It is rebuilt in scratch space, and its subfolders are overlaid.
- What belongs to another user or group cannot be copied up. Such folders are made in the upper layer beforehand.
- A folder that was there before cannot be renamed, nor can anything move between overlays. `os.rename` then copies.
"""

import collections
import contextlib
import ctypes
import errno
import fcntl
import functools
import itertools
import os
import re
import shutil
import socket
import stat
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch_systolic._sandbox import linux
from torch_systolic._sandbox.scratch import is_within

_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 0x20, 0x1000, 0x4000, 0x40000
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_CAPABILITIES_VERSION = 0x20080522
# They hold devices and the kernel's state, and no files of the user's.
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"
# For files that are mounts, or lie directly in rebuilt folders. Any others are read-only.
_MOST_COPIED_BYTES = 1 << 28
# How far to look for folders of other owners that the user may write in, below each overlay or likely place.
_MOST_SEARCHED_ENTRIES = 2000


def enter(scratch: str, real: Sequence[str], likely: Sequence[str]) -> tuple[int, dict[str, str]]:
    """Call it in a process with one thread, which is of no further use if it raises OSError.

    Writes under the folders `real` reach the disk. `likely` are paths under which the script may well write.
    Returns a descriptor of the folder of upper layers, and by each layer's path in it, the folder that it covers.
    """
    here, is_privileged = os.getcwd(), _unshare()
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    view = _View(scratch, is_privileged, [os.path.realpath(path) for path in (here, *likely)])
    view.cover("/")
    for folder in real:
        with contextlib.suppress(OSError):
            _mount(folder, view.root + folder, flags=_BIND)
    if os.statvfs(view.root + here).f_flag & os.ST_RDONLY and os.access(here, os.W_OK):
        raise OSError(errno.EROFS, "the working directory cannot be overlaid")
    layers = os.open(view.layers, os.O_RDONLY)
    os.chroot(view.root)
    os.chdir(here)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if os.geteuid() != 0:
        linux.call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_VERSION, 0)), bytes(24))
    if not is_privileged:
        os.rename, os.replace = _or_by_copying(os.rename), _or_by_copying(os.replace)
    return layers, view.covered


def _unshare() -> bool:
    """Whether that took no user namespace. In one, the process keeps its user and group."""
    with contextlib.suppress(OSError):
        linux.call("unshare", _NEW_MOUNTS | _NEW_NETWORK)
        return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", _NEW_USERS | _NEW_MOUNTS | _NEW_NETWORK)
    for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
        Path("/proc/self", name).write_text(text)
    return False


class _View:
    def __init__(self, scratch: str, is_privileged: bool, likely: Sequence[str]) -> None:
        self.root, self.layers, self._memory = (os.path.join(scratch, name) for name in ("root", "layers", "memory"))
        self.covered: dict[str, str] = {}
        self._scratch, self._is_privileged, self._likely = scratch, is_privileged, likely
        self._mounts = _mount_points()
        self._bytes_left = _MOST_COPIED_BYTES
        self._count = 0
        for folder in (self.root, self.layers, self._memory):
            os.mkdir(folder)
        _mount("tmpfs", self._memory, "tmpfs")
        # With `volatile`, unmounting does not wait for the disk.
        renaming = "redirect_dir=on" if is_privileged else "userxattr"
        self._options = [f"{renaming},volatile", renaming]
        # An upper layer cannot lie on NFS, or on a container's own overlay.
        if not self._can_overlay():
            _mount("tmpfs", self.layers, "tmpfs")
            if not self._can_overlay():
                raise OSError(errno.ENODEV, "overlays cannot be mounted")

    def cover(self, path: str) -> None:
        """Shows `path` at its place under the new root. For a folder, an empty one is there already."""
        target, below = self.root + path, self._mounts_below(path)
        if path in _KERNEL_FOLDERS:
            _mount(path, target, flags=_BIND | _RECURSIVE)
            if path == "/dev":
                _make_read_only(target)
                if os.path.isdir(_SHARED_MEMORY) and not os.path.islink(_SHARED_MEMORY):
                    self.cover(_SHARED_MEMORY)
        elif os.path.isfile(path):
            if os.path.getsize(path) <= self._bytes_left and os.access(path, os.R_OK | os.W_OK):
                self._bytes_left -= os.path.getsize(path)
                shutil.copy2(path, target)
            else:
                Path(target).touch()
                _bind_read_only(path, target)
        elif os.path.isdir(path) and os.access(path, os.X_OK):
            if self._overlay(path, target):
                for mount in below:
                    self.cover(mount)
            elif below or path == _SHARED_MEMORY:
                self._rebuild(path, target, below)
            else:
                _bind_read_only(path, target)

    def _mounts_below(self, path: str) -> list[str]:
        """Only the outermost."""
        inner = [mount for mount in self._mounts if mount != path and is_within(mount, path)]
        return [mount for mount in inner if not any(other != mount and is_within(mount, other) for other in inner)]

    def _new_layer(self, path: str) -> str:
        self._count += 1
        layer = os.path.join(self._memory if path == _SHARED_MEMORY else self.layers, str(self._count))
        os.makedirs(f"{layer}/work")
        self._copy_folder(path, f"{layer}/upper")
        return layer

    def _can_overlay(self) -> bool:
        works = self._overlay(self._memory, self.root)
        if works:
            linux.call("umount", self.root)
        self.covered.clear()
        return works

    def _overlay(self, path: str, target: str) -> bool:
        layer = self._new_layer(path)
        if is_within(self._scratch, path):
            with contextlib.suppress(OSError):
                # A device 0, 0 hides the name.
                parent = self._copy_up(path, f"{layer}/upper", os.path.dirname(self._scratch))
                os.mknod(os.path.join(parent, os.path.basename(self._scratch)), stat.S_IFCHR, 0)
        if not self._is_privileged and not self._mounts_below(path):
            for folder in self._foreign_folders(path):
                with contextlib.suppress(OSError):
                    self._copy_up(path, f"{layer}/upper", folder)
        with contextlib.ExitStack() as stack:
            # By descriptor, since a comma or colon in a path would end the option.
            lower, upper, work = (_short_name(stack, one) for one in (path, f"{layer}/upper", f"{layer}/work"))
            for options in self._options:
                with contextlib.suppress(OSError):
                    _mount("overlay", target, "overlay", f"lowerdir={lower},upperdir={upper},workdir={work},{options}")
                    self.covered[f"{self._count}/upper"] = path
                    return True
        return False

    def _rebuild(self, path: str, target: str, below: Sequence[str]) -> None:
        upper = f"{self._new_layer(path)}/upper"
        self.covered[f"{self._count}/upper"] = path
        _mount(upper, target, flags=_BIND)
        # A folder may let users in and not let them list it.
        names = {
            os.path.relpath(one, path).partition("/")[0] for one in (*below, *self._likely) if is_within(one, path)
        }
        with contextlib.suppress(OSError):
            names.update(os.listdir(path))
        for name in sorted(names - {"."}):
            source, copy = os.path.join(path, name), os.path.join(target, name)
            try:
                status = os.lstat(source)
            except OSError:
                continue
            if stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(source), copy)
            elif stat.S_ISDIR(status.st_mode) and source != self._scratch:
                os.mkdir(copy, 0o700 if os.access(source, os.X_OK) else 0)
                self.cover(source)
            elif stat.S_ISREG(status.st_mode):
                self.cover(source)

    def _foreign_folders(self, top: str) -> Iterator[str]:
        """Folders that the user may write in, and that have another owner or group or lie below one that has."""
        ours = os.geteuid(), os.getegid()
        for start in dict.fromkeys([*(path for path in self._likely if is_within(path, top)), top]):
            while not os.path.isdir(start):
                start = os.path.dirname(start)
            if not is_within(start, self._scratch):
                yield start
            waiting, entries_left = collections.deque([(start, False)]), _MOST_SEARCHED_ENTRIES
            while waiting and entries_left > 0:
                folder, is_in_foreign = waiting.popleft()
                with contextlib.suppress(OSError), os.scandir(folder) as entries:
                    for entry in itertools.islice(entries, entries_left):
                        entries_left -= 1
                        if entry.is_dir(follow_symlinks=False) and entry.path != self._scratch:
                            status = entry.stat(follow_symlinks=False)
                            is_foreign = (status.st_uid, status.st_gid) != ours
                            if (is_foreign or is_in_foreign) and os.access(entry.path, os.W_OK):
                                yield entry.path
                            if is_foreign or start != top:
                                waiting.append((entry.path, is_foreign))

    def _copy_up(self, top: str, upper: str, folder: str) -> str:
        for name in Path(folder).relative_to(top).parts:
            top, upper = os.path.join(top, name), os.path.join(upper, name)
            if not os.path.isdir(upper):
                self._copy_folder(top, upper)
        return upper

    def _copy_folder(self, source: str, copy: str) -> None:
        status = os.stat(source)
        os.mkdir(copy)
        if self._is_privileged:
            os.chown(copy, status.st_uid, status.st_gid)
        os.chmod(copy, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _mount_points() -> list[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    points = (re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4]) for line in lines)
    return sorted({os.fsdecode(point) for point in points})


def _mount(source: str, target: str, kind: str | None = None, options: str | None = None, flags: int = 0) -> None:
    linux.call("mount", source, target, kind, flags, options)


def _bind_read_only(path: str, target: str) -> None:
    _mount(path, target, flags=_BIND)
    _make_read_only(target)


def _make_read_only(target: str) -> None:
    _mount("none", target, flags=_REMOUNT | _BIND | _READ_ONLY | (os.statvfs(target).f_flag & _LOCKED_FLAGS))


def _short_name(stack: contextlib.ExitStack, path: str) -> str:
    descriptor = os.open(path, os.O_PATH)
    stack.callback(os.close, descriptor)
    return f"/proc/self/fd/{descriptor}"


def _or_by_copying(rename: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(rename)
    def renaming(src: Any, dst: Any, **folders: int | None) -> None:
        try:
            rename(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or any(one is not None for one in folders.values()):
                raise
            source, target = os.fsdecode(src).rstrip("/"), os.fsdecode(dst).rstrip("/")
            copy = f"{target}.{os.getpid()}.part"
            is_folder = stat.S_ISDIR(os.lstat(source).st_mode)
            remove = shutil.rmtree if is_folder else os.unlink
            if is_folder:
                shutil.copytree(source, copy, symlinks=True)
            else:
                shutil.copy2(source, copy, follow_symlinks=False)
            try:
                rename(copy, target)
            except OSError:
                remove(copy)
                raise
            remove(source)

    return renaming
