"""What is on the device while a program runs, by what it is for."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch_systolic import _C
from torch_systolic._runtime import events
from torch_systolic.plan._costs import Array, Costs
from torch_systolic.plan._findings import ROLES, Role, Tensors
from torch_systolic.plan._recording import Launched
from torch_systolic.plan._roles import Roles

_MOST_SAMPLES = 300


class Span(NamedTuple):
    """Equal arrays that exist from one moment to another, both included."""

    array: Array
    count: int  # type: ignore[assignment]
    role: Role
    first: int = 0
    last: int = 0
    # Whether they exist only while the program runs.
    is_temporary: bool = False
    is_trained: bool = False

    @property
    def bytes(self) -> int:
        return self.count * self.array.bytes


@dataclass
class Usage:
    # What is on the device before the program, and what that allocates.
    held: list[Span]
    allocated: list[Span]
    moments: int = 1

    @property
    def held_bytes(self) -> int:
        return sum(span.bytes for span in self.held)

    def curve(self, share: Callable[[Span], float] = lambda _: 1) -> list[float]:
        """The bytes at each moment, counting that share of each span."""
        changes = [0.0] * (self.moments + 1)
        changes[0] = sum(span.bytes * share(span) for span in self.held)
        for span in self.allocated:
            changes[span.first] += (size := span.bytes * share(span))
            changes[span.last + 1] -= size
        return list(itertools.accumulate(changes[:-1]))

    def at_peak(self) -> list[Span]:
        curve = self.curve()
        moment = curve.index(max(curve))
        return self.held + [span for span in self.allocated if span.first <= moment <= span.last]


def held_tensors(tensors: _C.LiveTensors, roles: Roles) -> list[Span]:
    spans = []
    for row, storages in tensors.rows()[0]:
        array = Array.of(row)
        kinds = Counter((roles.of(array, storage), roles.is_trained(storage)) for storage in storages)
        spans += [Span(array, count, role, is_trained=is_trained) for (role, is_trained), count in kinds.items()]
    return spans


def _held_at(launch: events.Launch, roles: Roles) -> list[Span]:
    assert launch.tensors
    spans = held_tensors(launch.tensors, roles)
    # Buffers that only other pending work holds, and copies of arguments that may not be overwritten.
    rest = launch.resident_bytes + launch.argument_bytes - sum(span.count * span.array.plain_bytes for span in spans)
    return spans + [Span(Array("uint8", (rest,), rest, rest, "other buffers", ""), 1, "temporaries")] * (rest > 0)


def usage_of(launch: events.Launch, costs: Costs, roles: Roles) -> Usage:
    assert launch.tensors
    held, storages = _held_at(launch, roles), launch.tensors.rows()[1]
    allocated = []
    for array, first, last, output, is_read_by_backward, is_read_by_others in costs.allocations:
        is_output = output >= 0
        storage = storages[output] if 0 <= output < len(storages) else 0
        role = roles.of(
            array, storage, is_kept=is_output or is_read_by_others, is_saved=is_output or is_read_by_backward
        )
        allocated.append(Span(array, 1, role, first, last, not is_output, roles.is_trained(storage)))
    return Usage(held, allocated, costs.moments)


def grouped(spans: Iterable[Span]) -> list[Tensors]:
    """By type and line, the largest first."""
    counts: Counter[tuple[Array, Role, bool]] = Counter()
    for span in spans:
        counts[span.array, span.role, span.is_temporary] += span.count
    found = [
        Tensors(array.type, count, count * array.bytes, array.op, array.place, is_temporary, role)
        for (array, role, is_temporary), count in counts.items()
    ]
    return sorted(found, key=lambda one: -one.bytes)


def timeline(step: list[Launched], roles: Roles) -> dict[Role, list[int]]:
    """The bytes of each role through a step. Each sample is the fullest moment of its stretch."""
    allocated: dict[int, list[tuple[float, ...]]] = {}
    moments: list[tuple[float, ...]] = []
    for recorded, launch in step:
        if recorded.number not in allocated:
            usage = usage_of(launch, recorded.costs, roles)
            parts = (
                Usage([], [span for span in usage.allocated if span.role == role], usage.moments) for role in ROLES
            )
            allocated[recorded.number] = list(zip(*(part.curve() for part in parts), strict=True))
        spans = _held_at(launch, roles)
        held = [sum(span.bytes for span in spans if span.role == role) for role in ROLES]
        moments += [tuple(map(sum, zip(held, moment, strict=True))) for moment in allocated[recorded.number]]
    stretch = -(-len(moments) // _MOST_SAMPLES) or 1
    samples = [max(moments[start : start + stretch], key=sum) for start in range(0, len(moments), stretch)]
    return {role: [round(sample[index]) for sample in samples] for index, role in enumerate(ROLES)}
