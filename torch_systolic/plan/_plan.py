"""Recording a block of code, and then pricing what it launched."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Literal

from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_systolic import _C, tpu
from torch_systolic._host import libtpu
from torch_systolic._host.slices import find_target
from torch_systolic._runtime import events
from torch_systolic._sandbox import block, journal
from torch_systolic.distributed import as_rank_zero
from torch_systolic.plan._compiler import Compiler
from torch_systolic.plan._dry import dry_run, folders_of_programs
from torch_systolic.plan._recording import Recording
from torch_systolic.plan._report import Report
from torch_systolic.plan._reporting import Progress, Reporter

# How a script is given its devices: only one, as a rank of torchrun, or all in one process.
Style = Literal["alone", "ranks", "mesh"]

_planning = threading.Lock()


class Plan:
    def __init__(self) -> None:
        # For the report's title.
        self.command = ""
        # Whether the work that is pending at the end of the block counts.
        self.is_complete = True
        self._refusals: list[str] = []
        self._report: Report | None = None
        self._reporter: Reporter | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise RuntimeError("a plan has its report only once its `with` block has ended without an error")
        return self._report


@contextlib.contextmanager
def plan(
    tpu_name: str, /, *, dry: bool = False, quick: bool = False, mesh: bool = False, progress: Progress | None = None
) -> Iterator[Plan]:
    """Runs the block as usual, and then prices its programs for a TPU such as "v6e-1".

    The figures are the TPU compiler's. With `quick`, or without libtpu, they are our own estimate.
    With `dry`, large tensors are neither computed nor allocated, and are of no use after the block. The block can
    then change no file and reach no server: such a call raises OSError. On a slice of several devices it runs as if
    torchrun had started it as rank 0. With `mesh` it has all of the slice's devices instead, for `torch.tpu.spmd`.
    `progress` is called with a line of text before each compile.
    """
    with priced(tpu_name, dry, quick, mesh, progress, confines=dry) as planned:
        yield planned
    planned.report.notes += journal.notes_of(planned._refusals)


@contextlib.contextmanager
def priced(
    tpu_name: str, dry: bool, quick: bool, mesh: bool, progress: Progress | None, *, confines: bool = False
) -> Iterator[Plan]:
    """Without `confines`, a dry run needs a process that is confined already and that ends after it."""
    target = find_target(tpu_name)
    style: Style = "mesh" if mesh else "ranks" if dry and target.devices > 1 else "alone"
    with contextlib.nullcontext() if quick or not libtpu.is_installed() else Compiler(tpu_name) as compiler:
        # A slice that the compiler does not know is refused before the block runs.
        _ = compiler and compiler.device
        planned = Plan()
        with recorded(planned, target.devices, style, dry, confines=confines):
            yield planned
        assert planned._reporter
        planned._report = planned._reporter.report(target, compiler, progress)


@contextlib.contextmanager
def recorded(planned: Plan, devices: int, style: Style, dry: bool, *, confines: bool = False) -> Iterator[None]:
    """Gives `planned` its reporter."""
    if not _planning.acquire(blocking=False):
        raise RuntimeError("another plan is being recorded; end its `with` block first")
    with contextlib.ExitStack() as stack:
        stack.callback(_planning.release)
        _start(devices if style == "mesh" else 1)
        _launch_pending_work()
        with contextlib.ExitStack() as running:
            if confines:
                planned._refusals = running.enter_context(block.confined(folders_of_programs()))
            if dry:
                running.enter_context(dry_run())
            if style == "ranks":
                running.enter_context(as_rank_zero(devices))
            if confines:
                running.callback(_drop_pending_work)
            recording = Recording(_C.Estimator())
            running.callback(_C.Estimator.stop)
            running.enter_context(events.observe(recording.note))
            running.enter_context(register_optimizer_step_post_hook(recording.note_step))
            yield
            recording.has_script_ended = True
            if planned.is_complete:
                _launch_pending_work()
        planned._reporter = Reporter(recording, planned.command, dry)


def _start(devices: int) -> None:
    if devices > 1 and not tpu.is_initialized():
        os.environ["TORCH_TPU_CPU_DEVICES"] = str(devices)
    tpu.init()
    if tpu.device_count() < devices:
        raise RuntimeError(
            f"a mesh of the slice needs {devices} devices, and this process has started with {tpu.device_count()}; "
            f"set TORCH_TPU_CPU_DEVICES={devices}"
        )


def _drop_pending_work() -> None:
    """What a block that failed left pending would otherwise run for real, at the next read or at exit."""
    with contextlib.suppress(RuntimeError, IndexError):
        _launch_pending_work()


def _launch_pending_work() -> None:
    for index in range(_C.device_count()):
        tpu.synchronize(index)
