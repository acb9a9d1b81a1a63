"""The calls of the C library that Python's `os` lacks."""

import ctypes
import os

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
PR_SET_PTRACER = 0x59616D61
# For `waitpid`: threads too, and only what the calling thread started or traces.
WAIT_FOR_ALL = 0x40000000
WAIT_FOR_OWN = 0x20000000

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Raises OSError if the function returns -1. Integers go as longs, and strings as paths."""
    words = [
        ctypes.c_long(one) if isinstance(one, int) else os.fsencode(one) if isinstance(one, str) else one
        for one in arguments
    ]
    result: int = getattr(_libc, name)(*words)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)
