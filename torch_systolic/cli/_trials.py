"""The runs of `systolic plan --search`, each in a process of its own."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from torch_systolic.cli import _script
from torch_systolic.cli._errors import CommandError
from torch_systolic.plan._plan import Plan, recorded
from torch_systolic.plan._search import Option, ScriptFailedError, Trial, targets_for


class Trials:
    def __init__(self, script: Path, arguments: Sequence[str], steps: int, is_mesh: bool) -> None:
        self._script, self._arguments, self._steps, self._is_mesh = script, arguments, steps, is_mesh

    def __call__(self, world_size: int) -> Trial:
        ours, theirs = multiprocessing.Pipe()
        with ours, tempfile.TemporaryFile("w+", errors="replace") as log:
            with theirs:
                ours.send((self._script, self._arguments, self._steps, world_size, self._is_mesh))
                # -P, or a user's torch.py in the working directory would be imported.
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                child = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
                )
            with child:
                try:
                    answer = ours.recv()
                except EOFError:
                    answer = None
                except KeyboardInterrupt:
                    child.kill()
                    raise
            if isinstance(answer, _script.NeedsMeshError):
                self._is_mesh = True
                return self(world_size)
            if isinstance(answer, Trial):
                return answer
            log.seek(0)
            output = log.read().strip()[-4000:]
            last = output.rpartition("\n")[2] or answer or f"its process ended with status {child.returncode}"
            raise ScriptFailedError(f"{output}\nthe script failed: {last}".lstrip())


def _trial(script: Path, arguments: Sequence[str], steps: int, world_size: int, is_mesh: bool) -> Trial:
    os.environ["TORCH_TPU_PLATFORM"] = "cpu"
    planned = Plan()
    with recorded(planned, world_size, "mesh" if is_mesh else "ranks", dry=True):
        remains = _script.run(script, arguments, steps, dry=True)
        planned.is_complete = not _script.was_stopped(remains)
    assert planned._reporter
    used = planned._reporter.devices_used
    options = [
        Option.of(target, planned._reporter.figures(target), 1 if used == 1 else world_size)
        for target in targets_for(world_size, used)
    ]
    if not options[0].peak_bytes:
        raise CommandError('it put nothing on the device; move the model there with .to("tpu"), and read a result')
    return Trial({option.generation: option for option in options}, used, is_mesh)


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as parent:
        try:
            parent.send(_trial(*parent.recv()))
        except _script.NeedsMeshError as needs_mesh:
            parent.send(needs_mesh)
        except CommandError as error:
            # A traceback, if there was one, says more.
            if not str(error).startswith("the script failed"):
                print(error, file=sys.stderr)
