"""A program as a list of the ops that the compiler gets."""

import os
from typing import NamedTuple

from torch_systolic import _C
from torch_systolic._runtime.origins import Line


class Array(NamedTuple):
    dtype: str
    # MLIR's name for that.
    element: str
    sizes: list[int]
    bytes: int

    def __str__(self) -> str:
        return f"{self.dtype}{self.sizes}"


class Op(NamedTuple):
    name: str
    # The numbers of values. The program's inputs have the first.
    operands: list[int]
    attributes: str
    operand_types: list[Array]
    result_types: list[Array]
    # PyTorch's op, behind its scope.
    origin: str
    line: Line | None

    def __str__(self) -> str:
        return f"{self.name} at {self.line}" if self.line else self.name


class Listing(NamedTuple):
    inputs: list[Array]
    # An op's regions come before it, and the program's `return` is last.
    ops: list[Op]
    # Each input that is donated, and the output that takes its place.
    donations: list[tuple[int, int]]


def read(program: _C.Program) -> Listing:
    inputs, rows, donations = program.listing()
    ops = []
    for name, operands, attributes, taken, given, origin, file, number in rows:
        line = Line(os.fsdecode(file), number) if file else None
        types = _arrays(taken), _arrays(given)
        ops.append(Op(name, operands, attributes, *types, origin.decode(errors="replace"), line))
    return Listing(_arrays(inputs), ops, donations)


def _arrays(rows: list[tuple[str, str, list[int], int]]) -> list[Array]:
    return [Array(*row) for row in rows]
