"""The process that traces a confined block.

It writes its id, and attaches once it has read a line. It answers with the problem, or an empty line. The next line
that it reads lists the threads that stay confined. It answers that once it has let go of the others and cleaned up.
"""

import contextlib
import json
import os
import select
import sys
from pathlib import Path

from torch_systolic._sandbox.downloads import Downloads
from torch_systolic._sandbox.journal import Journal
from torch_systolic._sandbox.rules import Places, Rules
from torch_systolic._sandbox.tracer import Tracer

_SHARED_BY_PROCESSES = ("/dev/shm/torch_", "/dev/shm/sem.", "/dev/shm/psm_")


def main(settings: str) -> None:
    # It may outlast the block, so it is nobody's child.
    if os.fork():
        return
    process, journal, places = json.loads(settings)
    _say(str(os.getpid()))
    sys.stdin.readline()
    rules = Rules(process, Places(*places), Journal(journal))
    if mapped := _mapped_file(process, rules):
        _say(f"{mapped!r} is mapped for writing. Close it first, or map it read-only")
        return
    try:
        tracer = Tracer(process, rules.judge)
    except OSError as error:
        _say(f"this process cannot be traced ({error.strerror}). Use `systolic plan --dry`")
        return
    _say("")
    requests = select.poll()
    requests.register(sys.stdin)
    with contextlib.suppress(ChildProcessError):
        while tracer.is_tracing and not requests.poll(0):
            tracer.step()
        tracer.let_go(kept=json.loads(sys.stdin.readline() or "[]") if requests.poll(0) else [])
        while tracer.is_letting_go:
            tracer.step()
    rules.remove_made(Downloads())
    _say("")
    # Whoever reads the process's output waits for all who hold it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    with contextlib.suppress(ChildProcessError):
        while True:
            tracer.step()
    rules.remove_made(Downloads())


def _mapped_file(process: int, rules: Rules) -> str | None:
    """Writing to a file through memory takes no system call."""
    for line in os.fsdecode(Path(f"/proc/{process}/maps").read_bytes()).splitlines():
        _, access, _, _, _, path = [*line.split(maxsplit=5), ""][:6]
        is_writable = access[1::2] == "ws" and os.path.isfile(path)
        if is_writable and not rules.may_change(path) and not path.startswith(_SHARED_BY_PROCESSES):
            return path
    return None


def _say(line: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), os.fsencode(line) + b"\n")
