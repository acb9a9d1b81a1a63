"""Confines this process for the length of a `with` block.

A process that has threads can enter no user namespace, and none can leave Landlock. So a tracer, in a process of its
own, refuses what would change a file or reach a server.
"""

import contextlib
import json
import multiprocessing.util
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_systolic._sandbox import linux
from torch_systolic._sandbox.downloads import cache_folders
from torch_systolic._sandbox.journal import Journal, UnconfinedError

_REMEDY = "Do that outside the block, or use `systolic plan --dry`, under which a script may write and download"
# The package's own __init__ would import PyTorch.
_START = """
import sys, types
package = sys.modules["torch_systolic"] = types.ModuleType("torch_systolic")
package.__path__ = [sys.argv[1]]
from torch_systolic._sandbox.block_tracer import main
main(sys.argv[2])
"""


@contextlib.contextmanager
def confined(real: Sequence[str]) -> Iterator[list[str]]:
    """The folders `real` take writes as usual. The list that it gives has the refusals once the block has ended.

    Processes and Python threads that start in the block stay confined, since they may hold its zeros.
    """
    # These outlast the block: multiprocessing's sockets, and the history that IPython writes as a cell runs.
    lasting = multiprocessing.util.get_temp_dir(), os.environ.get("IPYTHONDIR") or os.path.expanduser("~/.ipython")
    places = [*real, *lasting], [tempfile.gettempdir(), "/dev/shm"], cache_folders()
    refusals: list[str] = []
    with contextlib.closing(Journal()) as journal:
        threads = set(threading.enumerate())
        settings = [os.getpid(), journal.descriptor, [list(map(os.path.realpath, folders)) for folders in places]]
        with subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, Path(__file__).parents[1], json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[journal.descriptor],
            bufsize=0,
            start_new_session=True,
        ) as tracer:
            # Yama lets only ancestors trace, but for the one that is named here.
            with contextlib.suppress(OSError):
                linux.prctl(linux.PR_SET_PTRACER, int(_answer(tracer)))
            if problem := _ask(tracer, ""):
                raise UnconfinedError(f"plan(dry=True) cannot protect your files, since {problem}")
            try:
                yield refusals
            except Exception as error:
                if cause := journal.cause_of(error):
                    error.add_note(f"The dry plan refused to {cause}. {_REMEDY}.")
                raise
            finally:
                begun = [one for one in threading.enumerate() if one not in threads]
                _ask(tracer, [one.native_id for one in begun if not isinstance(one, threading._DummyThread)])
                refusals += journal.refusals()


def _ask(tracer: "subprocess.Popen[bytes]", request: object) -> str:
    assert tracer.stdin
    with contextlib.suppress(BrokenPipeError):
        tracer.stdin.write(json.dumps(request).encode() + b"\n")
    return _answer(tracer)


def _answer(tracer: "subprocess.Popen[bytes]") -> str:
    assert tracer.stdout
    waiting = select.poll()
    waiting.register(tracer.stdout)
    # The tracer wakes only for a system call of ours.
    while not waiting.poll(5):
        pass
    line = tracer.stdout.readline()
    return os.fsdecode(line).strip() if line else "its tracer ended"
