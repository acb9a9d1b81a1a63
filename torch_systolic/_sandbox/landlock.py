"""Has the kernel refuse this process, and all that it starts, any write outside a few folders."""

import contextlib
import os
import struct
from collections.abc import Sequence

from torch_systolic._sandbox import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION, _PATH_RULE = 1, 1
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
# From removing a folder to making a link, and then linking or renaming into another folder.
_CHANGE_FOLDERS = sum(1 << bit for bit in range(4, 14))
# Before it, Landlock either refuses all renames between folders or lets files be truncated.
_LEAST_VERSION = 3


def is_available() -> bool:
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION) >= _LEAST_VERSION
    except OSError:
        return False


def restrict(folders: Sequence[str]) -> None:
    """Call it in a process with one thread."""
    rights = _WRITE_FILE | _TRUNCATE | _CHANGE_FOLDERS
    rules = linux.call("syscall", _CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    # A script may open its own output by name, as /dev/stdout.
    streams = dict.fromkeys(("/dev", "/proc", "/proc/self/fd/1", "/proc/self/fd/2"), _WRITE_FILE | _TRUNCATE)
    for path, allowed in (streams | dict.fromkeys(folders, rights)).items():
        # A pipe takes no rule, and needs none.
        with contextlib.suppress(OSError):
            place = os.open(path, os.O_PATH)
            try:
                linux.call("syscall", _ADD_RULE, rules, _PATH_RULE, struct.pack("=Qi", allowed, place), 0)
            finally:
                os.close(place)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)
