"""The runs of `systolic plan --search`, each in a process of its own."""

import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch_systolic._sandbox.journal import UnconfinedError
from torch_systolic._sandbox.process import Confinement
from torch_systolic.cli import _confined, _script
from torch_systolic.cli._errors import CommandError
from torch_systolic.plan._plan import Plan, recorded
from torch_systolic.plan._search import Option, ScriptFailedError, Trial, targets_for


class Trials:
    def __init__(self, script: Path, arguments: Sequence[str], steps: int, is_mesh: bool) -> None:
        self._script, self._arguments, self._steps, self._is_mesh = script, arguments, steps, is_mesh

    def __call__(self, world_size: int) -> Trial:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                trial = functools.partial(self._trial, world_size, log.fileno())
                return _confined.call(trial, self._script, self._arguments, passes_ctrl_c=False)
            except _script.NeedsMeshError:
                self._is_mesh = True
                return self(world_size)
            except UnconfinedError:
                raise
            except (CommandError, RuntimeError, IndexError) as error:
                log.seek(0)
                output = log.read().strip()[-4000:]
                reason = error.reason if isinstance(error, _script.ScriptError) else str(error).splitlines()[-1]
                raise ScriptFailedError(f"{output}\nthe script failed: {reason}".lstrip()) from None

    def _trial(self, world_size: int, log: int, confinement: Confinement) -> Trial:
        os.environ["TORCH_TPU_PLATFORM"] = "cpu"
        for stream, replacement in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
            os.dup2(replacement, stream)
        planned = Plan()
        with recorded(planned, world_size, "mesh" if self._is_mesh else "ranks", dry=True):
            remains = _script.run(self._script, self._arguments, self._steps, confinement.journal)
            planned.is_complete = not _script.was_stopped(remains)
        assert planned._reporter
        used = planned._reporter.devices_used
        reports = {target: planned._reporter.figures(target) for target in targets_for(world_size, used)}
        first = next(iter(reports.values()))
        notes = _script.notes_on(remains, confinement.journal, has_run=bool(first.programs))
        if not first.peak_bytes:
            raise CommandError('it put nothing on the device; move the model there with .to("tpu"), and read a result')
        options = [Option.of(target, report, 1 if used == 1 else world_size) for target, report in reports.items()]
        return Trial({option.generation: option for option in options}, used, self._is_mesh, notes)
