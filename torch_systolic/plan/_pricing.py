"""From one recorded program to its part of the report, by way of the TPU compiler."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torch_systolic._host.formatting import size
from torch_systolic._host.generations import Generation
from torch_systolic._runtime.compile_check import lowering_for_tpu
from torch_systolic.plan._compiler import Compiler, Estimate
from torch_systolic.plan._findings import Fusion, Program, Tensors
from torch_systolic.plan._hlo import Instruction
from torch_systolic.plan._liveness import temporaries_at_peak
from torch_systolic.plan._memory import Usage, grouped
from torch_systolic.plan._recording import Recorded

MOST_FUSIONS = 20
PASSES_NOTE = (
    "A float32 matrix product takes several passes at full precision, which is PyTorch's default. bfloat16, or "
    'torch.set_float32_matmul_precision("medium"), takes one.'
)
OPEN_LOOP_NOTE = "A loop whose length is not known beforehand counts once, so the time may be longer."
# With this the compiler finishes a program that does not fit, and so tells what is large in it.
_FINISH_ANYWAY = {"xla_tpu_no_crash_on_oom": True}
_HBM_NEEDED = re.compile(r"(?:temporaries \(|space hbm\. Used )([\d.]+)([KMGT])")


class Priced(NamedTuple):
    program: Program
    tensors: list[Tensors]
    notes: list[str]
    unestimated_bytes: int = 0


def price(compiler: Compiler, recorded: Recorded, usage: Usage) -> Priced:
    launch = recorded.worst
    tensors = grouped(usage.held + [span for span in usage.allocated if not span.is_temporary])
    held = launch.resident_bytes, launch.argument_bytes
    least_bytes = sum(held) + launch.result_bytes
    program = Program(recorded.number, recorded.place, recorded.runs, launch.program.size, least_bytes, *held)
    if launch.argument_bytes + launch.result_bytes > compiler.hbm_bytes:
        program.status = "too large"
        program.problem = (
            f"its arguments ({size(launch.argument_bytes)}) and new results ({size(launch.result_bytes)}) alone "
            "are more than the device holds, so it was not compiled."
        )
        return Priced(program, tensors, [])
    with lowering_for_tpu():
        stablehlo = launch.program.stablehlo()
    began = time.perf_counter()
    try:
        estimate = _compile(compiler, stablehlo)
    except RuntimeError as error:
        program.status, program.problem = "refused", f"the compiler refuses it: {' '.join(str(error).split())[:600]}"
        if isinstance(error, torch.OutOfMemoryError) and (needed := _HBM_NEEDED.search(str(error))):
            program.status = "too large"
            besides = least_bytes if "temporaries" in needed[0] else launch.resident_bytes
            program.peak_bytes = max(least_bytes, besides + round(float(needed[1]) * 1024 ** " KMGT".index(needed[2])))
        return Priced(program, tensors, [])
    program.compile_seconds = time.perf_counter() - began
    program.peak_bytes = max(least_bytes, launch.resident_bytes + estimate.allocated_bytes)
    if estimate.allocated_bytes > compiler.hbm_bytes:
        program.status = "too large"
    _fill_in_speed(program, estimate, compiler.target.generation)
    return Priced(program, [*tensors, *_temporaries(estimate)], list(_notes(estimate)), estimate.unestimated_bytes)


def _compile(compiler: Compiler, stablehlo: str) -> Estimate:
    try:
        return compiler.compile(stablehlo, _FINISH_ANYWAY)
    except RuntimeError:
        # Past the addresses that a chip has, it fails all the same, and no longer says why.
        return compiler.compile(stablehlo)


def _fill_in_speed(program: Program, estimate: Estimate, generation: Generation) -> None:
    program.flops, program.bytes_accessed = estimate.flops, estimate.bytes_accessed
    program.estimated_cycles = estimate.estimated_cycles
    program.estimated_seconds = program.estimated_cycles / generation.clock_hz
    computing = estimate.matrix_unit_flops / generation.bfloat16_flops
    # The bytes include some that never leave the chip, and can take longer at HBM's speed than the whole estimate.
    moving = min(program.bytes_accessed / generation.bytes_per_second, program.estimated_seconds / 2)
    program.bound = "compute" if computing > moving else "memory"
    counts: Counter[tuple[str, str, str]] = Counter()
    cycles: Counter[tuple[str, str, str]] = Counter()
    for step, times in estimate.runs.counts.items():
        if step.cycles and step.results:
            key = _name(step), max(step.results, key=lambda array: array.bytes).torch_type, step.source.place
            counts[key] += times
            cycles[key] += times * step.cycles
    program.fusions = [
        Fusion(op, kind, counts[op, kind, place], total, place)
        for (op, kind, place), total in cycles.most_common(MOST_FUSIONS)
    ]


def _name(step: Instruction) -> str:
    return step.source.op or step.opcode


def _temporaries(estimate: Estimate) -> list[Tensors]:
    found = Counter(
        (array.torch_type, array.bytes, _name(step), step.source.place)
        for step, array in temporaries_at_peak(estimate.hlo)
    )
    return [Tensors(kind, count, count * each, op, place, True) for (kind, each, op, place), count in found.items()]


def _notes(estimate: Estimate) -> Iterator[str]:
    if estimate.matrix_unit_flops > 2 * estimate.flops:
        yield PASSES_NOTE
    if estimate.runs.open_loops:
        yield OPEN_LOOP_NOTE
    if any(step.opcode == "while" for step in estimate.runs.counts):
        yield "The bytes accessed count the body of a loop, such as long attention's, once."
