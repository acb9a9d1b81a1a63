"""Makes this process look as it would on another system, by failing system calls as a container's filter does."""

import ctypes
import errno
import os
import struct

_UNSHARE, _LANDLOCK, _PTRACE = 272, 444, 101
DENIED = {
    "overlay": [],
    "user": [],
    "landlock": [_UNSHARE],
    "tracer": [_UNSHARE, _LANDLOCK],
    "nothing": [_UNSHARE, _LANDLOCK, _PTRACE],
}
ORDINARY_USER = 12345
_LOAD_NUMBER, _SKIP_UNLESS_EQUAL, _RETURN, _FAIL, _ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
_SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS = 4, 22, 38


def become(system):
    def prctl(*arguments):
        assert ctypes.CDLL(None).prctl(*map(ctypes.c_long, (*arguments, 0, 0, 0))) == 0

    if system == "user" and os.geteuid() == 0:
        os.setgroups([ORDINARY_USER + 1])
        os.setgid(ORDINARY_USER)
        os.setuid(ORDINARY_USER)
        prctl(_SET_DUMPABLE, 1)
    steps = [(_LOAD_NUMBER, 0, 0, 0)]
    for number in DENIED[system]:
        steps += [(_SKIP_UNLESS_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | errno.EPERM)]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl(_SET_NO_NEW_PRIVS, 1)
    prctl(_SET_SECCOMP, 2, ctypes.addressof(program))
