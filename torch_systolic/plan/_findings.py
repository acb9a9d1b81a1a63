"""What a plan finds. The JSON is these classes, field for field. Sizes are in bytes on one device."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Tpu:
    name: str
    kind: str
    devices: int
    hbm_bytes: int
    # Published peaks of one device.
    bfloat16_flops: float
    bytes_per_second: float


@dataclass
class Tensors:
    """Those of one type that one line made."""

    type: str
    count: int
    bytes: int
    op: str
    # "file:line", or empty.
    place: str
    # Whether they exist only while a program runs.
    temporary: bool = False


@dataclass
class Fusion:
    """The steps of a compiled program that have one type and come from one line, in one run."""

    op: str
    type: str
    count: int
    estimated_cycles: int
    place: str


@dataclass
class Collective:
    kind: str
    type: str
    group_size: int
    # In one run of its program.
    count: int
    # Of the whole tensor: what an all-gather gives, or a reduce-scatter takes.
    bytes: int
    # By each device, on a ring.
    bytes_sent: int
    place: str


@dataclass
class Program:
    number: int
    # The line at which it first ran.
    place: str
    runs: int
    ops: int
    # With the tensors that stay on the device beside it, in its worst run. A lower bound if `flops` is None.
    peak_bytes: int
    # The parts of that: tensors that it does not use, and its arguments. The rest are results and temporaries.
    resident_bytes: int
    argument_bytes: int
    status: Literal["compiled", "too large", "refused"] = "compiled"
    problem: str = ""
    # For one run. None if the compiler gave no figures.
    flops: int | None = None
    bytes_accessed: int | None = None
    estimated_cycles: int | None = None
    estimated_seconds: float | None = None
    bound: Literal["compute", "memory"] | None = None
    compile_seconds: float = 0
    fusions: list[Fusion] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)


@dataclass
class Hazard:
    kind: Literal["recompile", "fallback", "host read", "64-bit"]
    count: int
    detail: str
    place: str


@dataclass
class Findings:
    tpu: Tpu
    command: str
    dry: bool
    programs: list[Program] = field(default_factory=list)
    peak_bytes: int = 0
    # Where the peak is.
    largest_tensors: list[Tensors] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    # What limits the figures.
    notes: list[str] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        """Whether the compiler takes every program, and the device has room for each."""
        return self.peak_bytes <= self.tpu.hbm_bytes and all(one.status == "compiled" for one in self.programs)

    @property
    def estimated_seconds(self) -> float:
        """Of all runs of the programs that compiled."""
        return sum(one.runs * (one.estimated_seconds or 0) for one in self.programs)


def is_too_large(findings: Findings) -> bool:
    """Whether memory is what keeps the programs from running."""
    return findings.peak_bytes > findings.tpu.hbm_bytes or any(one.status == "too large" for one in findings.programs)
