"""Runs programs on the device and on the CPU, and says what is wrong."""

import collections
import dataclasses

import torch

from tests.fuzz.compare import first_mismatch, second_value
from tests.fuzz.execute import labels, run_iteration
from tests.fuzz.rounding import other_rounding

# A rounding that flips a comparison shows in about one run of three, and a program can have hundreds.
OTHER_RUNS = 128
# A compile costs about as much as so many of those.
RUNS_BEFORE_ONE_DEVICE = 12


@dataclasses.dataclass(frozen=True)
class Fault:
    kind: str
    description: str


def _other_runs(program, iteration, counts):
    function = program.function()
    counts["needed float64"] += 1
    for seed in range(OTHER_RUNS):
        with other_rounding(seed):
            results = run_iteration(program, function, iteration, "cpu")
        yield results
        if program.mesh and seed == RUNS_BEFORE_ONE_DEVICE:
            yield _run_without_mesh(program, iteration, counts)
    if program.is_compiled:
        # Dynamo splits some ops, such as addcdiv, before any backend sees them. This one then runs the CPU's kernels.
        yield run_iteration(program, torch.compile(function, backend="aot_eager"), iteration, "cpu")


def _run_without_mesh(program, iteration, counts):
    """Where one device differs from the CPU in the same way, the mesh has changed nothing."""
    counts["needed one device"] += 1
    alone = dataclasses.replace(program, mesh=None)
    return [y.cpu() for y in run_iteration(alone, _function_for_device(alone), iteration, "tpu")]


def _is_split(y):
    found = torch.tpu.spmd.sharding_of(y)
    return found is not None and any(entry is not None for entry in found[1])


def _compare(program, iteration, actual, counts):
    if any(y.device.type != "tpu" for y in actual):
        return Fault("device", "a result is not on the device")
    if program.mesh and iteration == 0:
        counts["with a split result"] += any(map(_is_split, actual))
    actual = [y.cpu() for y in actual]
    expected = run_iteration(program, program.function(), iteration, "cpu")
    others = _other_runs(program, iteration, counts)
    found = second_value(program, actual) or first_mismatch(labels(program), actual, expected, others)
    return found and Fault(found[0], f"in iteration {iteration}, {found[1]}")


def _function_for_device(program):
    if not program.is_compiled:
        return program.function()
    # Dynamo would otherwise take each program for the last one with other sizes.
    torch.compiler.reset()
    return torch.compile(program.function())


def _fault_of_launch(stats):
    if stats["fallbacks"]:
        return Fault("fallback", f"{', '.join(stats['fallbacks'])} ran on the CPU")
    return None if stats["executions"] else Fault("idle", "the device ran nothing")


def _check(programs, counts):
    functions = [_function_for_device(program) for program in programs]
    faults = [None] * len(programs)
    for iteration in range(programs[0].iterations):
        torch.tpu.reset_stats()
        results = [run_iteration(p, f, iteration, "tpu") for p, f in zip(programs, functions, strict=True)]
        for i, program in enumerate(programs):
            faults[i] = faults[i] or _compare(program, iteration, results[i], counts)
        stats = torch.tpu.stats()
        faults = [fault or _fault_of_launch(stats) for fault in faults]
        if all(faults):
            return faults
    # New sizes that need no new program show that an earlier one was padded.
    counts["padded"] += programs[0].changes_sizes and stats["compilations"] + stats["disk_hits"] == 0
    return faults


def _is_refused_by_tracing(program, error):
    """Whether torch.compile raises the same on the CPU, before any backend sees the program."""
    torch.compiler.reset()
    function = torch.compile(program.function(), backend="aot_eager")
    try:
        for iteration in range(program.iterations):
            run_iteration(program, function, iteration, "cpu")
    except Exception as on_cpu:  # noqa: BLE001
        return type(on_cpu) is type(error)
    return False


def check(programs, counts=None):
    """The first fault of each program, or None. They are recorded together, so an error or a fallback is one of all."""
    try:
        return _check(programs, collections.Counter() if counts is None else counts)
    except Exception as error:  # noqa: BLE001  (the CPU raises nothing, so any error is a finding)
        if programs[0].is_compiled and _is_refused_by_tracing(programs[0], error):
            return [None]
        return [Fault("error", f"{type(error).__name__}: {str(error).strip()[:500]}")] * len(programs)
