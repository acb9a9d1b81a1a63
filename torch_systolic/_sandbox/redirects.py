"""Rewrites the paths in a traced dry run's system calls, so that it works in a shadow of the files.

It is for use with Landlock, which refuses whatever write this fails to redirect.
"""

import errno
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from torch_systolic._sandbox import calls
from torch_systolic._sandbox.calls import Call, Name, Verdict
from torch_systolic._sandbox.rules import Rules
from torch_systolic._sandbox.scratch import is_within
from torch_systolic._sandbox.shadow import Shadow

_NAMES: dict[int, Name] = calls.LOOKS | calls.OPENS | calls.MAKES | calls.REMOVES | calls.CHANGES


class Redirects:
    def __init__(self, folder: str, real: Sequence[str], rules: Rules) -> None:
        """Paths under `real` stay as they are. `rules` judge all that is not redirected."""
        self._folder, self._shadow, self._real, self._rules = folder, Shadow(folder), real, rules

    def judge(self, call: Call) -> Verdict:
        if call.number in calls.CHANGES_OPEN:
            return self._change_open(call, 0)
        if call.number in (calls.BIND, calls.CONNECT) and (given := calls.socket_path(call.address())):
            return self._meet(call, self._resolve(call, given, None, follows=False))
        if call.number in calls.MOVES:
            return self._move(call, *calls.MOVES[call.number])
        if (name := _NAMES.get(call.number)) is None:
            return self._rules.judge(call)
        if not (given := call.text(name)):
            return self._change_open(call, name.folder) if call.number in calls.CHANGES else 0
        path = self._resolve(call, given, name.folder, call.follows(name) or given.endswith("/"))
        place = self._place_for(call, path) if self._is_shadowed(path) else self._rules.judge(call) or path
        if isinstance(place, int):
            return place
        # A program may act by the name of the link that started it.
        if call.number == calls.EXECVE and os.path.realpath(os.path.join(call.link(None), given)) == place:
            return 0
        place += "/" * given.endswith("/")
        return 0 if place == given else {name.path: os.fsencode(place)}

    def _resolve(self, call: Call, given: str, folder: int | None, follows: bool) -> str:
        start = "" if given.startswith("/") else os.readlink(call.link(folder)).rstrip("/") + "/"
        return self._shadow.resolve(start + given, follows)

    def _is_shadowed(self, path: str) -> bool:
        is_the_kernels = path.startswith(("/proc/", "/sys/", "/dev/")) and not is_within(path, "/dev/shm")
        return not is_the_kernels and not any(is_within(path, folder) for folder in self._real)

    def _place_for(self, call: Call, path: str) -> str | int:
        """Where the call should act, or its verdict."""
        shadow, number = self._shadow, call.number
        place = shadow.place_of(path)
        if number in calls.LOOKS:
            return path if number == calls.CHDIR and not shadow.is_taken(path) else place
        if shadow.is_taken(path):
            return place if number in calls.OPENS else shadow.take(path, with_contents=True)
        exists, is_folder = os.path.lexists(path), os.path.isdir(path) and not os.path.islink(path)
        if number in calls.OPENS:
            flags = call.open_flags
            if is_folder:
                # One is opened for writing to get a file with no name.
                if flags & calls.WRITING:
                    return self._folder
                return place if place == path else shadow.fill_listing(path)
            if exists and flags & os.O_CREAT and flags & os.O_EXCL:
                return errno.EEXIST
            if not flags & calls.WRITING or not (os.path.isfile(path) if exists else flags & os.O_CREAT):
                return path
            return shadow.take(path, with_contents=not flags & os.O_TRUNC)
        if number in calls.MAKES:
            return errno.EEXIST if exists else shadow.take(path, with_contents=False)
        if not exists:
            return errno.ENOENT
        if number in calls.REMOVES:
            if is_folder != call.removes_a_folder:
                return errno.EISDIR if is_folder else errno.ENOTDIR
            return self._vacate(path) or shadow.take(path, with_contents=False)
        return calls.PRETEND if is_folder else shadow.take(path, with_contents=True)

    def _vacate(self, path: str) -> int:
        """A real folder can go only if it is empty."""
        is_folder = not self._shadow.is_taken(path) and os.path.isdir(path) and not os.path.islink(path)
        return errno.ENOTEMPTY if is_folder and os.listdir(self._shadow.fill_listing(path)) else 0

    def _move(self, call: Call, *names: Name) -> Verdict:
        source, target = paths = [self._resolve(call, call.text(name), name.folder, False) for name in names]
        if not all(map(self._is_shadowed, paths)):
            return errno.EXDEV if any(map(self._is_shadowed, paths)) else self._rules.judge(call)
        if not os.path.lexists(self._shadow.place_of(source)):
            return errno.ENOENT
        if error := self._vacate(target):
            return error
        # The call may yet fail, and must then leave both as they were.
        places = (self._shadow.take(path, with_contents=True) for path in paths)
        return {name.path: os.fsencode(place) for name, place in zip(names, places, strict=True)}

    def _change_open(self, call: Call, descriptor: int | None) -> Verdict:
        """A real file that is open for reading keeps its mode and dates."""
        return 0 if self._rules.may_change(os.readlink(call.link(descriptor))) else calls.PRETEND

    def _meet(self, call: Call, path: str) -> Verdict:
        """A socket's path in the shadow would be too long, so it gets an abstract name, and a file stands for it."""
        if call.number == calls.BIND:
            if os.path.lexists(self._shadow.place_of(path)):
                return errno.EADDRINUSE
            Path(self._shadow.take(path, with_contents=False)).touch()
        address = call.address()[:2] + b"\0" + hashlib.sha256(os.fsencode(self._folder + path)).hexdigest().encode()
        return {1: address, 2: len(address)}
