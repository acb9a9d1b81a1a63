"""What became of the marks: each tensor's sharding, and the collectives of the compiled programs."""

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from torch_systolic import _C
from torch_systolic._host import hlo
from torch_systolic._host.protobuf import Message
from torch_systolic.tpu._devices import synchronize
from torch_systolic.tpu.spmd._marking import sharding_of
from torch_systolic.tpu.spmd._mesh import Spec

_KINDS = ("all-gather", "all-reduce", "all-to-all", "collective-broadcast", "collective-permute", "reduce-scatter")


@dataclass(frozen=True)
class Collective:
    """All of one kind. One inside a loop on the device counts once for each launch."""

    kind: str
    count: int
    bytes: int
    """Of their results on one device, in all."""


@dataclass
class Report:
    """It is filled in when its block ends."""

    shardings: dict[str, Spec | None] = field(default_factory=dict)
    """By name. None is a tensor on one device."""
    collectives: list[Collective] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{name}: {'on one device' if spec is None else spec}" for name, spec in self.shardings.items()]
        lines += [f"{one.count} x {one.kind}, {one.bytes:,} bytes a device" for one in self.collectives]
        return "\n".join(lines if self.collectives else [*lines, "no collectives"])


@contextlib.contextmanager
def explain(tensors: nn.Module | Mapping[str, Tensor] | None = None) -> Iterator[Report]:
    """Reports the collectives of the work in the block, and how a module's or a dict's tensors are sharded after it."""
    report = Report()
    synchronize()
    _C.note_mesh_launches(True)
    try:
        yield report
        synchronize()
    finally:
        launched = _C.note_mesh_launches(False)
    counts: collections.Counter[str] = collections.Counter()
    sizes: collections.Counter[str] = collections.Counter()
    for program, launches in launched:
        for kind, size in collectives_in(hlo.module_in(program)):
            counts[kind] += launches
            sizes[kind] += launches * size
    report.collectives = [Collective(kind, counts[kind], size) for kind, size in sizes.most_common()]
    for name, tensor in (tensors.state_dict() if isinstance(tensors, nn.Module) else tensors or {}).items():
        found = sharding_of(tensor)
        report.shardings[name] = None if found is None else found[1]


def collectives_in(module: Message) -> Iterator[tuple[str, int]]:
    """Field numbers are those of hlo.proto. An asynchronous one is counted where it is done."""
    for computation in module.messages(3):
        for instruction in computation.messages(2):
            if (kind := instruction.text(2).removesuffix("-done")) in _KINDS:
                yield kind, _bytes_of(instruction.message(3))


def _bytes_of(shape: Message) -> int:
    return sum(element.bytes_of(math.prod(array.integers(3))) for element, array in hlo.arrays_in(shape))
