"""The program that the compiler made, read from XLA's HloModuleProto. Field numbers are those of hlo.proto."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_systolic._host import hlo
from torch_systolic._host.protobuf import Message

_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')
# What the compiler writes where it has no estimate.
_NO_ESTIMATE = 2**63 - 1
_MOVERS = ("fusion", "reshape", "reverse", "select-and-scatter", "sort")


class Array(NamedTuple):
    element: hlo.Element
    sizes: list[int]
    minor_to_major: list[int]
    tile: list[int]
    # 0 is HBM.
    memory_space: int

    @property
    def bytes(self) -> int:
        """With the padding that tiling adds."""
        sizes = [self.sizes[axis] for axis in self.minor_to_major] or list(self.sizes)
        for axis, tile in enumerate(reversed(self.tile[-len(sizes) :] if sizes else [])):
            sizes[axis] = -(-sizes[axis] // tile) * tile
        return self.element.bytes_of(math.prod(sizes))

    @property
    def torch_type(self) -> str:
        return f"{self.element.torch_name}{self.sizes}"

    def __str__(self) -> str:
        space = f":S({self.memory_space})" if self.memory_space else ""
        layout = f"{{{','.join(map(str, self.minor_to_major))}{space}}}" if self.sizes else ""
        return f"{self.element.xla_name}[{','.join(map(str, self.sizes))}]{layout}"


class Source(NamedTuple):
    """Where in the user's program something was recorded."""

    op: str = ""
    file: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        # For an op with no location, MLIR gives its line in the program's own text, which it names "-".
        return "" if self.file in ("", "-") else f"{self.file}:{self.line}"


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    results: list[Array]
    source: Source
    cycles: int
    proto: Message = field(repr=False)
    operands: list["Instruction"] = field(repr=False)
    called: list["Computation"] = field(repr=False)

    @property
    def is_unestimated(self) -> bool:
        """Whether it moves data and yet has no cycles. A SparseCore's work ends in a step named "..._offload_..."."""
        is_offloaded = self.opcode == "async-done" and "_offload_" in self.name
        return not self.cycles and (self.opcode in _MOVERS or is_offloaded)

    def __str__(self) -> str:
        results = ", ".join(map(str, self.results))
        operands = ", ".join(f"%{operand.name}" for operand in self.operands)
        parts = [
            f"%{self.name} = {results if len(self.results) == 1 else f'({results})'} {self.opcode}({operands})",
            self.proto.text(11) or self.proto.text(28),
            *(f"calls=%{computation.name}" for computation in self.called),
            f"estimated_cycles={self.cycles}" if self.cycles else "",
            f"{self.source.op} {self.source.place}".strip(),
        ]
        return ", ".join(filter(None, parts))


@dataclass(eq=False)
class Computation:
    name: str
    instructions: list[Instruction]
    root: Instruction


def _array(element: hlo.Element, shape: Message) -> Array:
    layout = shape.message(5)
    tile = next((tile.integers(1) for tile in layout.messages(6)), [])
    return Array(element, shape.integers(3), layout.integers(1), tile, layout.integer(8))


class Module:
    def __init__(self, module_with_config: bytes) -> None:
        module = self._proto = hlo.module_in(module_with_config)
        frames = module.message(17)
        files, places = frames.texts(1), frames.messages(3)
        # The ids of frames, places and files count from 1.
        self._frames = [
            (files[(place := places[frame.integer(1) - 1]).integer(1) - 1], place.integer(3))
            for frame in frames.messages(4)
        ]
        # Callees come before their callers, and operands before their users.
        self._computations: dict[int, Computation] = {}
        for computation in module.messages(3):
            instructions: dict[int, Instruction] = {}
            for proto in computation.messages(2):
                instructions[proto.integer(35)] = self._instruction(proto, instructions)
            self._computations[computation.integer(5)] = Computation(
                computation.text(1), list(instructions.values()), instructions[computation.integer(6)]
            )
        self.entry = self._computations[module.integer(6)]
        by_id = {instruction.proto.integer(35): instruction for instruction in self.entry.instructions}
        orders = {entry.integer(1): entry.message(2).integers(1) for entry in module.message(7).messages(1)}
        # The entry's instructions as they run.
        self.schedule = [by_id[one] for one in orders.get(module.integer(6), by_id)]

    def _instruction(self, proto: Message, earlier: dict[int, Instruction]) -> Instruction:
        metadata = proto.message(7)
        frame = metadata.integer(15)
        file, line = self._frames[frame - 1] if frame else (metadata.text(3), metadata.integer(4))
        estimate = _CYCLES.search(hlo.backend_config(proto, self._proto))
        return Instruction(
            name=proto.text(1),
            opcode=proto.text(2),
            results=[_array(*one) for one in hlo.arrays_in(proto.message(3))],
            source=Source(metadata.text(2), file, line),
            cycles=int(estimate[1]) if estimate and int(estimate[1]) != _NO_ESTIMATE else 0,
            proto=proto,
            operands=[earlier[operand] for operand in proto.integers(36)],
            called=[self._computations[callee] for callee in proto.integers(38)],
        )

    def __str__(self) -> str:
        """A listing in the manner of XLA's, without most attributes."""
        return "\n".join(
            f"{'ENTRY ' * (computation is self.entry)}%{computation.name} {{\n"
            + "".join(f"  {instruction}\n" for instruction in computation.instructions)
            + "}\n"
            for computation in self._computations.values()
        )
