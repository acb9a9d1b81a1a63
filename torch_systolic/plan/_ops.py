"""What a plan reads from a program before it is compiled."""

import math
import re
from collections import Counter

from torch_systolic._runtime.listing import Array, Op
from torch_systolic.distributed import Traffic
from torch_systolic.plan._findings import Collective

_WIDE_INTEGERS = ("int64", "uint64")
_WIDE_FLOATS = ("float64", "complex128")
# Token ids, positions and counters stay below this, and cost next to nothing.
_FEWEST_COSTLY_INTEGERS = 1 << 16
_MOVES = re.compile(
    "bitcast_convert|broadcast_in_dim|case|concatenate|constant|convert|dynamic_(update_)?slice|gather|iota|"
    "optimization_barrier|pad|reshape|return|reverse|slice|transpose|while"
)


def place_of(op: Op) -> str:
    return str(op.line).encode(errors="surrogateescape").decode(errors="replace") if op.line else ""


def wide_operand(op: Op) -> Array | None:
    """The largest 64-bit array that the op computes with, if that is worth telling."""
    costly = [
        array
        for array in op.operand_types + op.result_types
        if math.prod(array.sizes) >= (2 if array.dtype in _WIDE_FLOATS else _FEWEST_COSTLY_INTEGERS)
        and array.dtype in _WIDE_FLOATS + _WIDE_INTEGERS
    ]
    return None if _MOVES.fullmatch(op.name) else max(costly, key=lambda array: array.bytes, default=None)


def collectives_among(ops: list[Op]) -> list[Collective]:
    found: Counter[tuple[str, str, int, int, str]] = Counter()
    for op in ops:
        if op.group_size:
            whole = max(op.operand_types + op.result_types, key=lambda array: array.bytes)
            found[op.name, str(whole), whole.bytes, op.group_size, place_of(op)] += 1
    return [
        Collective(kind, array, ranks, count, size, Traffic(kind, ranks, size).bytes_sent, place)
        for (kind, array, size, ranks, place), count in found.items()
    ]
