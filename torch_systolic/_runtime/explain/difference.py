"""How a program differs from the one most like it among those before."""

import collections
import functools
import textwrap
from collections.abc import Sequence

from torch_systolic import _C
from torch_systolic._runtime import listing
from torch_systolic._runtime.listing import Array, Listing

# How many programs are read in full to find the nearest.
_CANDIDATES = 4


def nearest(program: _C.Program, earlier: Sequence[_C.Program]) -> int | None:
    """Its position in `earlier`, or None if none has most of its ops in common. Of equals, the latest."""
    latest_first = range(len(earlier) - 1, -1, -1)
    likely = sorted(
        latest_first, key=lambda i: (earlier[i].wiring_hash != program.wiring_hash, abs(earlier[i].size - program.size))
    )
    now = _listing(program)
    distances = {i: _distance(_listing(earlier[i]), now) for i in likely[:_CANDIDATES]}
    alike = [i for i, (ops, _) in distances.items() if ops <= min(len(now.ops), len(_listing(earlier[i]).ops))]
    return min(alike, key=distances.__getitem__, default=None)


def describe(earlier: _C.Program, program: _C.Program) -> str:
    if earlier.key == program.key:
        return "it is the same, but has other compiler options or was dropped from memory"
    before, now = _listing(earlier), _listing(program)
    if [op.name for op in before.ops] != [op.name for op in now.ops]:
        return "; ".join(filter(None, (_changed_inputs(before, now), _changed_ops(before, now))))
    return _changed_inputs(before, now) or _changed_details(before, now)


@functools.lru_cache(maxsize=2 * _CANDIDATES)
def _listing(program: _C.Program) -> Listing:
    return listing.read(program)


def _brief(*arrays: Array) -> str:
    return ", ".join(f"{array.element}[{','.join(map(str, array.sizes))}]" for array in arrays)


def _distance(before: Listing, now: Listing) -> tuple[int, int]:
    """How many ops only one of them has, and then how many inputs differ."""
    counts = collections.Counter(op.name for op in now.ops)
    counts.subtract(op.name for op in before.ops)
    return sum(map(abs, counts.values())), sum(a != b for a, b in zip(before.inputs, now.inputs, strict=False))


def _changed_inputs(before: Listing, now: Listing) -> str:
    if len(before.inputs) != len(now.inputs):
        return f"it has {len(now.inputs)} inputs instead of {len(before.inputs)}"
    changed = [i for i, (old, new) in enumerate(zip(before.inputs, now.inputs, strict=True)) if old != new]
    if not changed:
        return ""
    first = changed[0]
    text = f"input {first} went from {_brief(before.inputs[first])} to {_brief(now.inputs[first])}"
    if user := next((op for op in now.ops if first in op.operands and op.line), None):
        text += f" (first used at {user.line})"
    return text + (f", and {len(changed) - 1} more changed" if changed[1:] else "")


def _changed_ops(before: Listing, now: Listing) -> str:
    old, new = next(pair for pair in zip(before.ops, now.ops, strict=False) if pair[0].name != pair[1].name)
    counts = f"it has {len(now.ops) - 1} ops instead of {len(before.ops) - 1}, and " * (len(now.ops) != len(before.ops))
    return f"{counts}the first op to differ is {new}, in place of {old}"


def _changed_details(before: Listing, now: Listing) -> str:
    """For programs with the same inputs and kinds of op."""
    for old, new in zip(before.ops[:-1], now.ops[:-1], strict=True):
        if old.result_types != new.result_types:
            return f"the result of {new} went from {_brief(*old.result_types)} to {_brief(*new.result_types)}"
        if old.attributes != new.attributes:
            was, is_now = (textwrap.shorten(op.attributes, 120) for op in (old, new))
            return f"{new} went from {{{was}}} to {{{is_now}}}"
        if old.operands != new.operands:
            return f"{new} takes other operands"
    old_results, results = before.ops[-1].operands, now.ops[-1].operands
    if old_results != results:
        return f"other tensors were alive when it ran: it gives {len(results)} where that gave {len(old_results)}"
    if before.donations != now.donations:
        return f"it updates other inputs in place: {len(now.donations)} where that updated {len(before.donations)}"
    return "its ops are the same, but other ones lie in a torch.compile graph"
