"""What a plan reads from a program before it is compiled. It relies on our printer's one op a line."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch_systolic.distributed import Traffic
from torch_systolic.plan._findings import Collective
from torch_systolic.plan._hlo import ELEMENTS

# An op with regions has its name on one line, and its attributes, types and location on the line that closes them.
_NAME = re.compile(r'\s*(?:%[%\d, ]+ = )?"\w+\.(\w+)"\(')
_ENDING = re.compile(r' : \(([^"]*?)\) -> \(([^"]*?)\)(?: loc\("([^"]*)"(?:\("([^"]*)":(\d+):0\))?\))?$')
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(complex<\w+>|\w+)>")
_GROUP_SIZE = re.compile(r"replica_groups = dense<.*?> : tensor<\d+x(\d+)xi64>")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2})")
_DTYPES = {mlir: (torch_name, width) for _, torch_name, width, mlir in ELEMENTS.values()}

_WIDE_INTEGERS = ("int64", "uint64")
_WIDE_FLOATS = ("float64", "complex128")
# Token ids, positions and counters stay below this, and cost next to nothing.
_FEWEST_COSTLY_INTEGERS = 1 << 16
_MOVES = re.compile(
    "bitcast_convert|broadcast_in_dim|case|concatenate|constant|convert|dynamic_(update_)?slice|gather|iota|"
    "optimization_barrier|pad|reshape|return|reverse|slice|transpose|while"
)
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute")


class Array(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]
    bytes: int

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.sizes)}"


class Op(NamedTuple):
    primitive: str
    # Its operands and its results.
    arrays: list[Array]
    attributes: str
    # PyTorch's op.
    name: str
    place: str


def ops_in(stablehlo: str) -> Iterator[Op]:
    primitives = []
    for line in stablehlo.split("\n"):
        if name := _NAME.match(line):
            primitives.append(name[1])
        if primitives and (ending := _ENDING.search(line)):
            arrays = [_array(*found) for found in _TENSOR.findall(ending[1] + ending[2])]
            place = f"{_unquoted(ending[4])}:{ending[5]}" if ending[4] else ""
            yield Op(primitives.pop(), arrays, line[: ending.start()], _unquoted(ending[3] or ""), place)


def wide_operand(op: Op) -> Array | None:
    """The largest 64-bit array that the op computes with, if that is worth telling."""
    costly = [
        array
        for array in op.arrays
        if math.prod(array.sizes) >= (2 if array.dtype in _WIDE_FLOATS else _FEWEST_COSTLY_INTEGERS)
        and array.dtype in _WIDE_FLOATS + _WIDE_INTEGERS
    ]
    return None if _MOVES.fullmatch(op.primitive) else max(costly, key=lambda array: array.bytes, default=None)


def collectives_among(ops: list[Op]) -> list[Collective]:
    found: Counter[tuple[str, Array, int, str]] = Counter()
    for op in ops:
        if op.primitive in _COLLECTIVES:
            ranks = int(groups[1]) if (groups := _GROUP_SIZE.search(op.attributes)) else 2
            found[op.primitive, max(op.arrays, key=lambda array: array.bytes), ranks, op.place] += 1
    return [
        Collective(kind, str(array), ranks, count, array.bytes, Traffic(kind, ranks, array.bytes).bytes_sent, place)
        for (kind, array, ranks, place), count in found.items()
    ]


def _array(sizes: str, element: str) -> Array:
    dtype, width = _DTYPES[element]
    shape = tuple(map(int, sizes.split("x")[:-1]))
    return Array(dtype, shape, math.prod(shape) * width)


def _unquoted(text: str) -> str:
    return _ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()), text.encode()).decode(errors="replace")
