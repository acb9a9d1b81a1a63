"""Running a user's script for a plan."""

import contextlib
import itertools
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_systolic._sandbox.journal import Journal, notes_of
from torch_systolic.cli._errors import CommandError


class _EnoughSteps(BaseException):
    """Not an Exception, which the script might catch."""


class Refused(NamedTuple):
    """The script failed because its dry run would not let it write or upload."""

    # It ends the sentence "the dry run refused to".
    refusal: str
    # Its frames hold the script's tensors.
    error: BaseException


class ScriptError(CommandError):
    # One line, such as "ValueError: the batch is too small".
    reason = ""


class NeedsMeshError(Exception):
    """The script failed as a rank of torchrun, and uses `torch.tpu.spmd`."""


def was_stopped(remains: object) -> bool:
    """In the middle of its work, so that what is pending does not count."""
    return isinstance(remains, _EnoughSteps | KeyboardInterrupt)


def run(path: Path, arguments: Sequence[str], steps: int | None, journal: Journal | None) -> object:
    """Returns its globals, or what ended it without fault and holds its frames. A dry run has a journal."""
    script = str(path.absolute())
    sys.argv = [script, *arguments]
    sys.path[0] = str(path.resolve().parent)
    try:
        with _stopping_after(steps):
            return runpy.run_path(script, run_name="__main__")
    except (_EnoughSteps, KeyboardInterrupt) as stop:
        return stop
    except SystemExit as stop:
        if stop.code in (None, 0):
            return stop
        if journal and (refusal := journal.cause_of(stop)):
            return Refused(refusal, stop)
        _check_style()
        raise _failure(f"the script exited with {stop.code!r}", f"it exited with {stop.code!r}") from None
    except Exception as error:  # noqa: BLE001  (it is the script's)
        if journal and (refusal := journal.cause_of(error)):
            return Refused(refusal, error)
        _check_style()
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        raise _failure(f"the script failed{_advice(error, journal is not None)}", _summary(error)) from None


def notes_on(remains: object, journal: Journal, has_run: bool) -> list[str]:
    """What a dry run refused. Raises CommandError if that stopped the script before there was anything to plan."""
    if not isinstance(remains, Refused):
        return notes_of(journal.refusals())
    cause = f"the dry run refused to {remains.refusal}"
    if not has_run:
        raise CommandError(
            f"{_summary(remains.error)}\nthe script stopped before it had run anything, because {cause}. Turn that "
            "part of it off for the plan"
        )
    return [f"The script was stopped because {cause}, and the figures cover what had run by then."]


def _failure(message: str, reason: str) -> ScriptError:
    error = ScriptError(message)
    error.reason = reason
    return error


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0].removesuffix(":")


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
