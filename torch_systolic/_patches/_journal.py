"""Undoes what Python counted during a training step that then failed on the device.

The device runs a step after the optimizer, the scheduler and the scaler have returned. While a step may yet fail, each
such call first leaves a snapshot of its object here. A steady step that has no checks on the device leaves none.
"""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

import torch

from torch_systolic import _C

Restore = Callable[[], None]

# More than the steps that are undecided at one time ever make.
_MOST_CALLS = 64


@dataclasses.dataclass(frozen=True)
class _Call:
    step: int
    restore: Restore
    # False for a call that may as well come once an epoch, outside the step.
    is_part_of_step: bool


class _Journal(threading.local):
    def __init__(self) -> None:
        self.calls: collections.deque[_Call] = collections.deque(maxlen=_MOST_CALLS)
        self.latest_step = 0
        self.gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self.is_in_call = False
        self.failure_count = 0


_journal = _Journal()


def record(snapshot: Callable[[], Restore], is_part_of_step: bool = True) -> bool:
    """Call it before an object changes. Returns whether the step is in doubt, and so whether the snapshot was taken.

    Earlier steps are decided first, so that no update ever uses a count that includes a failed one.
    """
    if _journal.is_in_call or not (step := _C.step_in_doubt()):
        return False
    _enter(step)
    _journal.calls.append(_Call(step, snapshot(), is_part_of_step))
    return True


@contextlib.contextmanager
def covering_inner_calls() -> Iterator[None]:
    """For an object whose snapshot includes those that it calls."""
    outer, _journal.is_in_call = _journal.is_in_call, True
    try:
        yield
    finally:
        _journal.is_in_call = outer


def note_leaves(step: int, has_open_checks: bool, leaves: list[tuple[torch.Tensor, bool]]) -> None:
    """A gradient that the step created goes back to None. One that it added to must outlive `zero_grad()`."""
    note_gradients(
        step, [(leaf, None if is_new else leaf.grad) for leaf, is_new in leaves if is_new or has_open_checks]
    )


def note_gradients(step: int, earlier: list[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
    _enter(step)
    known = {id(leaf) for leaf, _ in _journal.gradients}
    _journal.gradients += [(leaf, gradient) for leaf, gradient in earlier if id(leaf) not in known]


def _enter(step: int) -> None:
    if step != _journal.latest_step:
        _journal.latest_step, _journal.gradients = step, []


def undo(step: int) -> None:
    _journal.failure_count += 1
    is_latest = step == _journal.latest_step
    for call in reversed(_journal.calls):
        if call.step == step and (is_latest or call.is_part_of_step):
            call.restore()
    if is_latest:
        for leaf, gradient in _journal.gradients:
            leaf.grad = gradient
        _journal.gradients = []


def failure_count() -> int:
    return _journal.failure_count


def clear() -> None:
    _journal.calls.clear()
    _journal.gradients = []
