"""Recording a block of code, and then compiling what it launched."""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from torch_systolic import _C, tpu
from torch_systolic._host.formatting import size
from torch_systolic._runtime import events, listing
from torch_systolic._runtime.compile_check import lowering_for_tpu
from torch_systolic.distributed import as_rank_zero
from torch_systolic.plan import _ops
from torch_systolic.plan._compiler import Compiler
from torch_systolic.plan._dry import dry_run
from torch_systolic.plan._findings import Hazard, Tpu
from torch_systolic.plan._pricing import Priced, price
from torch_systolic.plan._recording import Recorded, Recording, tensors_on
from torch_systolic.plan._report import Report

Progress = Callable[[str], object]

_MOST_TENSORS = 20
_DRY_NOTE = (
    "This was a dry run, in which large tensors read as zeros. Whatever the script decides from their values (early "
    "stopping, the sizes that nonzero gives, routing among experts) may differ in a real run."
)
_NOTABLE_SHARE = 0.25
_UNESTIMATED_NOTE = (
    "The compiler gives no cycles for gathers, scatters and some copies. They are much of the work here, so the time "
    "may be far longer."
)
_planning = threading.Lock()


class Plan:
    def __init__(self) -> None:
        # For the report's title.
        self.command = ""
        # Whether the work that is pending at the end of the block counts.
        self.is_complete = True
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise RuntimeError("a plan has its report only once its `with` block has ended without an error")
        return self._report


@contextlib.contextmanager
def plan(tpu_name: str, /, *, dry: bool = False, progress: Progress | None = None) -> Iterator[Plan]:
    """Runs the block as usual, and then compiles its programs for a TPU such as "v6e-1".

    With `dry`, large tensors are neither computed nor allocated, and are of no use after the block. On a slice of
    several devices the block then runs as if torchrun had started it as rank 0.
    `progress` is called with a line of text before each compile.
    """
    if not _planning.acquire(blocking=False):
        raise RuntimeError("another plan is being recorded; end its `with` block first")
    try:
        with Compiler(tpu_name) as compiler:
            device = _describe(compiler)
            planned, recording = Plan(), Recording()
            tpu.init()
            _launch_pending_work()
            with _dry_run_on(device) if dry else contextlib.nullcontext(), events.observe(recording.note):
                yield planned
                if planned.is_complete:
                    _launch_pending_work()
            planned._report = _report(Report(device, planned.command, dry), recording, compiler, progress)
    finally:
        _planning.release()


def _describe(compiler: Compiler) -> Tpu:
    target = compiler.target
    peaks = target.generation.bfloat16_flops, target.generation.bytes_per_second
    return Tpu(
        target.name, f"TPU {target.generation.name.removeprefix('tpu')}", target.devices, compiler.hbm_bytes, *peaks
    )


@contextlib.contextmanager
def _dry_run_on(device: Tpu) -> Iterator[None]:
    with dry_run(), as_rank_zero(device.devices) if device.devices > 1 else contextlib.nullcontext():
        yield


def _launch_pending_work() -> None:
    for index in range(_C.device_count()):
        tpu.synchronize(index)


def _report(report: Report, recording: Recording, compiler: Compiler, progress: Progress | None) -> Report:
    # Tensors can be on the device without any program having run since.
    tensors = tensors_on(0)
    report.peak_bytes = sum(one.bytes for one in tensors)
    wide: Counter[tuple[str, str]] = Counter()
    notes = [_DRY_NOTE] * report.dry
    unestimated_bytes = 0
    for number, recorded in enumerate(recording.programs.values(), 1):
        if progress:
            progress(f"compiling program {number} of {len(recording.programs)} ({recorded.program.size:,} ops)")
        priced = _price(compiler, recorded, number, wide)
        report.programs.append(priced.program)
        notes += priced.notes
        unestimated_bytes += recorded.runs * priced.unestimated_bytes
        if priced.program.peak_bytes >= report.peak_bytes:
            report.peak_bytes, tensors = priced.program.peak_bytes, priced.tensors
    report.largest_tensors = sorted(tensors, key=lambda one: -one.bytes)[:_MOST_TENSORS]
    report.hazards = sorted(_hazards(recording, wide), key=lambda one: -one.count)
    # Those bytes are read as well as written.
    if 2 * unestimated_bytes / report.tpu.bytes_per_second > _NOTABLE_SHARE * report.estimated_seconds:
        notes.append(_UNESTIMATED_NOTE)
    if any(program.collectives for program in report.programs):
        notes.append(f"The figures are those of rank 0 of {report.tpu.devices}. Times leave out the network's.")
    elif report.tpu.devices > 1:
        notes.append(f"The script made no collective call, so it uses 1 of the {report.tpu.devices} devices.")
    report.notes = list(dict.fromkeys(notes))
    return report


def _price(compiler: Compiler, recorded: Recorded, number: int, wide: Counter[tuple[str, str]]) -> Priced:
    with lowering_for_tpu():
        stablehlo = recorded.program.stablehlo()
        ops = listing.read(recorded.program).ops
    priced = price(compiler, recorded, stablehlo, number)
    priced.program.collectives = _ops.collectives_among(ops)
    for op in ops:
        if array := _ops.wide_operand(op):
            wide[f"{op.origin or op.name} on {array}", _ops.place_of(op)] += recorded.runs
    return priced


def _hazards(recording: Recording, wide: Counter[tuple[str, str]]) -> Iterator[Hazard]:
    alike = defaultdict(list)
    for number, recorded in enumerate(recording.programs.values(), 1):
        alike[recorded.program.wiring_hash, recorded.place].append(number)
    for (_, place), (first, *others) in alike.items():
        if others:
            yield Hazard("recompile", len(others), f"program {first} again, with other sizes or constants", place)
    for (op, place), count in recording.fallbacks.items():
        yield Hazard("fallback", count, f"{op} runs on the CPU", place)
    for place, count in recording.reads.items():
        yield Hazard("host read", count, f"{size(recording.bytes_read[place])} in all", place)
    for (detail, place), count in wide.items():
        yield Hazard("64-bit", count, detail, place)
