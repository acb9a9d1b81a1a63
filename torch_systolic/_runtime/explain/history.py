"""The latest programs of the process, and the warning for a loop that keeps adding to them."""

import collections
import itertools
import sys
import traceback
import warnings
from typing import NamedTuple

from torch_systolic import _C
from torch_systolic._runtime.events import NewProgram
from torch_systolic._runtime.explain import difference

_COMPILES_THAT_WARN = 10
_REMEMBERED_STACKS = 4096
_DEFER_AND_FUSE = 0


class RecompilationWarning(UserWarning):
    """A loop keeps compiling new programs."""


class _Numbered(NamedTuple):
    number: int
    program: _C.Program


_numbers = itertools.count(1)
_latest: collections.deque[_Numbered] = collections.deque(maxlen=64)
_compiles_by_stack: collections.Counter[int] = collections.Counter()
_has_warned = False


def note(event: NewProgram) -> None:
    """Call it for each new program, before anybody asks about that."""
    _latest.append(_Numbered(next(_numbers), event.program))
    # Padded programs get ever rarer, and op by op every line compiles for a long time.
    is_counted = event.source == "compiler" and not event.is_padded and not event.continues
    if is_counted and _C.eager_mode() == _DEFER_AND_FUSE and not _has_warned:
        _count_compile(event)


def explain(program: _C.Program) -> tuple[int, str]:
    """The number of a program that was just noted, and how it differs from the nearest before it."""
    latest = list(_latest)
    position = next((i for i, one in enumerate(latest) if one.program is program), 0)
    nearest = difference.nearest(program, [one.program for one in latest[:position]])
    if nearest is None:
        return latest[position].number, "no recent program is like it"
    number, earlier = latest[nearest]
    return latest[position].number, f"compared with program {number}, {difference.describe(earlier, program)}"


def _count_compile(event: NewProgram) -> None:
    """A loop comes back to the same stack of lines, where a helper that reads for many callers does not."""
    global _has_warned
    if len(_compiles_by_stack) > _REMEMBERED_STACKS:
        _compiles_by_stack.clear()
    stack = hash(tuple((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())))
    _compiles_by_stack[stack] += 1
    if _compiles_by_stack[stack] < _COMPILES_THAT_WARN:
        return
    _has_warned = True
    number, cause = explain(event.program)
    warnings.warn_explicit(
        f"this line has made the tpu device compile {_COMPILES_THAT_WARN} programs. The latest is program {number}: "
        f"{cause}. Keep sizes and ops the same from one step to the next; TORCH_TPU_EXPLAIN=1 shows each compile",
        RecompilationWarning,
        event.line.file or "<unknown>",
        event.line.number,
    )
