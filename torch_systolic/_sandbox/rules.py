"""Refuses the system calls with which a traced dry run would change a file or reach a server."""

import errno
import mmap
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch_systolic._sandbox import calls
from torch_systolic._sandbox.calls import Call
from torch_systolic._sandbox.connections import Connections
from torch_systolic._sandbox.downloads import Downloads
from torch_systolic._sandbox.journal import Journal
from torch_systolic._sandbox.scratch import is_within

_OWN_ENTRIES = re.compile(r"^/(proc/self|proc/thread-self|dev(?=/fd/))(?=/)")


class Places(NamedTuple):
    """Where a traced run may write."""

    # Anything may change under these.
    free: Sequence[str]
    # New names may be made directly in these.
    temporary: Sequence[str] = ()
    # New names may be made anywhere under these.
    caches: Sequence[str] = ()


class Rules:
    def __init__(self, process: int, places: Places, journal: Journal, proxy_port: int | None = None) -> None:
        # The new names. All that lies under them is the run's own too.
        self._made: set[str] = set()
        self._places, self._journal, self._connections = places, journal, Connections(journal, proxy_port)
        self._streams = {os.path.realpath(f"/proc/{process}/fd/{number}") for number in (1, 2)}

    def judge(self, call: Call) -> int:
        """The errno with which the call must fail, or 0."""
        number, arguments = call.number, call.arguments
        if number in calls.WRITES:
            return self._write(call)
        if number == calls.MMAP:
            is_shared = arguments[3] & mmap.MAP_SHARED and not arguments[3] & mmap.MAP_ANONYMOUS
            return self._write_file(call.link(4)) if is_shared and arguments[2] & mmap.PROT_WRITE else 0
        if number in calls.OPENS:
            flags = call.open_flags
            return self._open(_path(call, calls.OPENS[number]), flags) if flags & calls.WRITING else 0
        if number in calls.MAKES:
            path = _path(call, calls.MAKES[number])
            return errno.EEXIST if os.path.lexists(path) else self._change(path)
        if name := calls.CHANGES.get(number) or calls.REMOVES.get(number):
            if not call.text(name) and name.folder is not None:
                return self._write_file(call.link(name.folder))
            return self._change(path) if os.path.lexists(path := _path(call, name)) else errno.ENOENT
        if number in calls.MOVES:
            source, target = (_path(call, name) for name in calls.MOVES[number])
            return (self._change(source) or self._change(target)) if os.path.lexists(source) else errno.ENOENT
        if number == calls.LISTEN:
            self._connections.servers.add(os.readlink(call.link(0)))
        if number in (calls.CONNECT, calls.BIND):
            return self._reach(call, call.address())
        return errno.ENOSYS if number in calls.ABSENT else 0

    def may_change(self, path: str) -> bool:
        if path in self._streams or any(is_within(path, folder) for folder in ("/proc", *self._places.free)):
            return True
        return path in self._made or any(str(parent) in self._made for parent in Path(path).parents)

    def remove_made(self, downloads: Downloads) -> None:
        """But for the downloads that are in a cache."""
        downloads.remove_others(filter(self._is_cached, self._made))
        Downloads().remove_others(path for path in self._made if not self._is_cached(path))
        self._made.clear()

    def _open(self, path: str, flags: int) -> int:
        if not os.path.lexists(path):
            return self._change(path) if flags & os.O_CREAT else 0
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return errno.EEXIST
        mode = os.lstat(path).st_mode
        # A folder is opened for writing to get a file with no name.
        is_harmless = not stat.S_ISREG(mode) and not stat.S_ISBLK(mode)
        return 0 if is_harmless or self._is_a_lock(path) else self._change(path)

    def _change(self, path: str) -> int:
        if self.may_change(path):
            return 0
        if not os.path.lexists(path):
            if not os.path.isdir(parent := os.path.dirname(path)):
                return errno.ENOENT
            if parent in self._places.temporary or self._is_cached(path):
                self._made.add(path)
                return 0
        # Python does without its bytecode.
        if "__pycache__" not in path:
            self._journal.note(f"change {path}")
        return errno.EROFS

    def _is_cached(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self._places.caches)

    def _is_a_lock(self, path: str) -> bool:
        """Libraries lock an empty file even to read their cache."""
        return path.endswith(".lock") and self._is_cached(path) and not os.path.getsize(path)

    def _write(self, call: Call) -> int:
        name = os.readlink(link := call.link(calls.WRITES[call.number]))
        if not name.startswith("socket:"):
            return self._write_file(link) if name.startswith("/") else 0
        if call.number in (calls.SENDTO, calls.SENDMSG) and (address := call.address()):
            return self._reach(call, address)
        return self._connections.judge_send(call, name)

    def _write_file(self, link: str) -> int:
        status, path = os.stat(link), os.readlink(link)
        is_a_file = status.st_nlink and (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
        # A semaphore is open under its first name, which is then deleted.
        if not is_a_file or self.may_change(path.removesuffix(" (deleted)")) or self._is_a_lock(path):
            return 0
        self._journal.note(f"change {path}")
        return errno.EROFS

    def _reach(self, call: Call, address: bytes) -> int:
        if not (name := calls.socket_path(address)):
            return 0 if call.number == calls.BIND else self._connections.judge_address(address)
        path = os.path.realpath(os.path.join(call.link(None), name))
        if call.number == calls.BIND:
            return self._change(path)
        # A daemon would write or send for the script.
        return 0 if self.may_change(path) else errno.ECONNREFUSED


def _path(call: Call, name: calls.Name) -> str:
    """Absolute and without links, as the thread would resolve it."""
    given = call.text(name)
    given = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}.get(given, given)
    path = os.path.join(call.link(name.folder), _OWN_ENTRIES.sub(f"/proc/{call.thread}", given))
    parent, last = os.path.split(path.rstrip("/"))
    if call.follows(name) or not given or last in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(parent), last)
