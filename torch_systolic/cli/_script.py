"""Running a user's script for a plan."""

import contextlib
import itertools
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_systolic._patches.dry_run.files import RealFileError
from torch_systolic.cli._errors import CommandError


class _EnoughSteps(BaseException):
    """Not an Exception, which the script might catch."""


class NeedsMeshError(Exception):
    """The script failed as a rank of torchrun, and uses `torch.tpu.spmd`."""


def was_stopped(remains: object) -> bool:
    return isinstance(remains, _EnoughSteps | KeyboardInterrupt | RealFileError)


def run(path: Path, arguments: Sequence[str], steps: int | None, dry: bool) -> object:
    """Returns its globals, or the exception that ended it without fault and that holds its frames."""
    script = str(path.absolute())
    sys.argv = [script, *arguments]
    sys.path[0] = str(path.resolve().parent)
    try:
        with _stopping_after(steps):
            return runpy.run_path(script, run_name="__main__")
    except (_EnoughSteps, KeyboardInterrupt, RealFileError) as stop:
        return stop
    except SystemExit as stop:
        if stop.code in (None, 0):
            return stop
        _check_style()
        raise CommandError(f"the script exited with {stop.code!r}") from None
    except Exception as error:  # noqa: BLE001  (it is the script's)
        _check_style()
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        raise CommandError(f"the script failed{_advice(error, dry)}") from None


def _check_style() -> None:
    from torch_systolic.distributed import _rehearsal

    if _rehearsal.is_on() and "torch_systolic.tpu.spmd" in sys.modules:
        raise NeedsMeshError


def _advice(error: Exception, dry: bool) -> str:
    if dry:
        return ". In a dry run large tensors read as zeros; if it needs their values, leave out --dry"
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return ". With --dry, large tensors take no memory on this host"
    return ". With --dry, it runs as rank 0 of the slice" if "env:// rendezvous" in str(error) else ""


@contextlib.contextmanager
def _stopping_after(steps: int | None) -> Iterator[None]:
    """Stops one step late, and leaves that one pending: only then has the step before been cut as in a long run."""
    taken = itertools.count(1)

    def count(*_: object) -> None:
        if steps is not None and next(taken) > steps:
            raise _EnoughSteps

    with register_optimizer_step_post_hook(count):
        yield
