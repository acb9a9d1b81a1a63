"""Run a script, and tell whether it would fit on a TPU, how fast it might be, and what will hurt.

It needs libtpu but no chip. Ctrl-C stops the script and plans what has run so far. The exit status is 0 if it fits,
3 if it does not, 2 for wrong usage, and 1 if the script failed or the compiler refused it.
"""

import argparse
import contextlib
import itertools
import os
import runpy
import shlex
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_systolic._host import libtpu
from torch_systolic._patches.dry_run.files import RealFileError
from torch_systolic.cli._errors import CommandError

_DOES_NOT_FIT = 3


class _EnoughSteps(BaseException):
    """Not an Exception, which the script might catch."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tpu", required=True, help="a Cloud name such as v6e-1 or v5p-8, or a topology such as v6e:2x4")
    add("--dry", action="store_true", help="neither compute nor allocate large tensors; they read as zeros")
    add("--steps", type=int, metavar="N", help="stop the script after N optimizer steps")
    add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    add("--html", type=Path, metavar="FILE", help="also write the report as a web page")
    add("script", type=Path, help="a Python program that uses the tpu device")
    add("args", nargs=argparse.REMAINDER, help="the script's own arguments")


def run(arguments: argparse.Namespace) -> int:
    from torch_systolic.plan import UnknownTpuError, plan
    from torch_systolic.plan._findings import is_too_large

    if not arguments.script.is_file():
        raise CommandError(f"there is no file {str(arguments.script)!r}; give the path of a Python script", status=2)
    if arguments.steps is not None and arguments.steps < 1:
        raise CommandError(f"--steps is {arguments.steps}; give 1 or more", status=2)
    files = _output_files(arguments)
    # This also makes torch.tpu.is_available() true, and leaves a chip to those who use it.
    os.environ["TORCH_TPU_PLATFORM"] = "cpu"
    began = time.monotonic()

    def show(line: str) -> None:
        print(f"systolic plan: [{time.monotonic() - began:4.0f} s] {line}", file=sys.stderr, flush=True)

    try:
        with plan(arguments.tpu, dry=arguments.dry, progress=show) as planned:
            if arguments.dry:
                show("a dry run: large tensors read as zeros, also in any new checkpoint that the script saves")
            planned.command = shlex.join([str(arguments.script), *arguments.args])
            # What the script's globals hold is still on the device.
            remains = _run_script(arguments)
            planned.is_complete = not isinstance(remains, _EnoughSteps | KeyboardInterrupt | RealFileError)
    except (UnknownTpuError, libtpu.MissingLibtpuError) as error:
        raise CommandError(str(error), status=2) from None
    except (RuntimeError, IndexError) as error:
        raise CommandError(str(error)) from None
    except KeyboardInterrupt:
        raise CommandError("interrupted", status=130) from None

    report = planned.report
    if not planned.is_complete:
        report.notes.append("The script was stopped early, and the figures cover what had run by then.")
    if isinstance(remains, RealFileError):
        report.notes.append(f"It was stopped because {remains}.")
    print(f"\n{report}", file=sys.__stdout__, flush=True)
    for kind, path in files.items():
        try:
            path.write_text(getattr(report, kind)(), encoding="utf-8")
        except OSError as error:
            raise CommandError(f"cannot write --{kind}: {error}", status=2) from None
    if is_too_large(report):
        return _DOES_NOT_FIT
    return 0 if report.fits else 1


def _output_files(arguments: argparse.Namespace) -> dict[str, Path]:
    """Checked before the long part, and resolved before the script can change the working directory."""
    files: dict[str, Path] = {}
    for kind in ("json", "html"):
        if given := getattr(arguments, kind):
            path = given.resolve()
            if path in (arguments.script.resolve(), *files.values()):
                raise CommandError(f"--{kind} {given} would overwrite the script or the other report", status=2)
            if (
                path.is_dir()
                or not path.parent.is_dir()
                or not os.access(path if path.exists() else path.parent, os.W_OK)
            ):
                raise CommandError(f"cannot write --{kind} {given}; name a file in a folder that exists", status=2)
            files[kind] = given.absolute()
    return files


def _run_script(arguments: argparse.Namespace) -> object:
    """Returns its globals, or the exception that ended it without fault and that holds its frames."""
    script = str(arguments.script.absolute())
    sys.argv = [script, *arguments.args]
    sys.path[0] = str(arguments.script.resolve().parent)
    try:
        with _stopping_after(arguments.steps):
            return runpy.run_path(script, run_name="__main__")
    except (_EnoughSteps, KeyboardInterrupt, RealFileError) as stop:
        return stop
    except SystemExit as stop:
        if stop.code in (None, 0):
            return stop
        raise CommandError(f"the script exited with {stop.code!r}") from None
    except Exception as error:  # noqa: BLE001  (it is the script's)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        raise CommandError(f"the script failed{_advice(error, arguments.dry)}") from None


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
