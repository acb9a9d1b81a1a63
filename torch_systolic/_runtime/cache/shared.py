"""Starts and ends the process that talks to the shared tier."""

import atexit
import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from torch_systolic import _C


def without_secrets(root: str) -> str:
    """A URL can hold a password before its host, or a signature in its query."""
    return re.sub(r"\?.*", "?***", re.sub(r"(?<=://)[^/]*@", "***@", root)) if "://" in root else root


def start_worker(root: str, patience: int) -> int:
    """Returns the descriptor of a socket that leads to it. If it cannot start, the first request warns of that."""
    ours, its = socket.socketpair()
    ours.setblocking(True)
    its.setblocking(True)
    with its:
        try:
            worker = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("shared_cache_worker.py")],
                env={**os.environ, "SHARED_CACHE_ROOT": root, "SHARED_CACHE_PATIENCE": str(patience)},
                stdin=its.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # Out of the reach of Ctrl-C, which the program may survive.
                start_new_session=True,
            )
        except OSError:
            return ours.detach()
    atexit.register(_finish, worker)
    return ours.detach()


def _finish(worker: "subprocess.Popen[bytes]") -> None:
    if _C.is_in_bad_fork():
        return
    with contextlib.suppress(KeyboardInterrupt):
        _C.finish_sharing()
    worker.kill()
    worker.wait()
