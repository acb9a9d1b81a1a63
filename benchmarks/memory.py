"""Whether memory stays flat over a long run. The peak is set while compiling, and would hide a slow leak."""

import statistics
from typing import Any

from benchmarks import workloads
from benchmarks.process import Worker

_PARTS = ("first", "second", "third", "last")


def measure(workload: str, engine: str, steps: int) -> dict[str, Any]:
    """The median resident memory in each quarter of `steps` steps, or tokens."""
    steps_a_call = workloads.NEW_TOKENS if workload in workloads.DECODING else 1
    calls = -(-steps // (steps_a_call * len(_PARTS)))
    row: dict[str, Any] = {"workload": workload, "steps": calls * steps_a_call * len(_PARTS)}
    with Worker(workload, engine) as worker:
        for part in _PARTS:
            answers = [worker.ask("step") for _ in range(calls)]
            row[f"MB in the {part} quarter"] = statistics.median_low(answer["resident_mb"] for answer in answers)
    return row | {"peak MB": answers[-1]["peak_mb"]}
