"""What a plan reads from a program before it is compiled."""

import math
from collections.abc import Iterator

from torch_systolic import _C
from torch_systolic.plan._costs import Array

_WIDE_FLOATS = ("float64", "complex128")
# Token ids, positions and counters stay below this, and cost next to nothing.
_FEWEST_COSTLY_INTEGERS = 1 << 16


def wide_ops(program: _C.Program) -> Iterator[tuple[str, str]]:
    """What each op that computes with many 64-bit numbers does, and its place."""
    for array in map(Array.of, _C.wide_arithmetic(program)):
        if math.prod(array.sizes) >= (2 if array.dtype in _WIDE_FLOATS else _FEWEST_COSTLY_INTEGERS):
            yield f"{array.op or 'an op'} on {array.type}", array.place
