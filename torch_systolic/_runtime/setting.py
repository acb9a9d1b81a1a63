"""A setting of the whole process, which `with` blocks of any thread change for a while."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

Value = TypeVar("Value")

_OUTSIDE_BLOCKS = -1


class _Entry(NamedTuple, Generic[Value]):
    # The highest is the top of the stack.
    height: int
    value: Value
    thread: int | None


class Setting(Generic[Value]):
    """A stack of values, from which each block removes its own.

    Blocks of several threads end in any order, so one that put back the value that it found would revive another's.
    """

    def __init__(self, default: Value, apply: Callable[[list[Value]], object]) -> None:
        """`apply` is given the stack, bottom first, after each change."""
        self._apply = apply
        self._heights = itertools.count(1)
        # In the order in which their blocks began.
        self._entries = {_OUTSIDE_BLOCKS: _Entry(0, default, None)}
        # The garbage collector can end an abandoned block at any moment.
        self._changing = threading.RLock()

    @contextlib.contextmanager
    def block(self, value: Value) -> Iterator[None]:
        key = next(self._heights)
        try:
            self._put(key, _Entry(key, value, threading.get_ident()))
            yield
        finally:
            self._put(key, None)

    def set(self, value: Value) -> contextlib.AbstractContextManager[None]:
        """Holds until this thread's innermost block ends, or for good. Entering the result makes it a block instead."""
        with self._changing:
            own = [key for key, entry in self._entries.items() if entry.thread in (None, threading.get_ident())]
            key, before = own[-1], self._entries[own[-1]]
            self._put(key, _Entry(next(self._heights), value, before.thread))
        return self._as_block(value, key, before)

    @contextlib.contextmanager
    def _as_block(self, value: Value, changed: int, before: _Entry[Value]) -> Iterator[None]:
        with self.block(value):
            with self._changing:
                if changed in self._entries:
                    self._put(changed, before)
            yield

    def _put(self, key: int, entry: _Entry[Value] | None) -> None:
        with self._changing:
            if entry is None:
                self._entries.pop(key, None)
            else:
                self._entries[key] = entry
            self._apply([one.value for one in sorted(self._entries.values(), key=lambda one: one.height)])
