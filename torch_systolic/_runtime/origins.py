"""Which of the user's lines an op came from. Finding it costs every op time, so it is done only on request."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torch_systolic import _C

# How the keys start under which a compiled graph's nodes keep their scopes.
SCOPE_ANNOTATION = "tpu scope: "

_changing = threading.Lock()
_line_requests = 0
_has_scopes = False


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" if self.file else "an unknown line"


def install() -> None:
    _C.set_code_folders([(os.fsencode(prefix), is_users) for prefix, is_users in _code_folders()])


@functools.cache
def _code_folders() -> list[tuple[str, bool]]:
    """All code is the user's but PyTorch's, ours, Python's own and what FX generates. The first match counts."""
    ours = [os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))]
    python = os.path.dirname(contextlib.__file__)
    kinds = [(ours, False), ([os.path.join(python, "site-packages")], True), ([python], False)]
    folders = [(os.path.join(path, ""), is_users) for paths, is_users in kinds for path in paths]
    return [*folders, ("<frozen ", False), ("<eval_with_key>", False)]


def is_users(file: str) -> bool:
    return next((verdict for prefix, verdict in _code_folders() if file.startswith(prefix)), True)


def users_line() -> Line:
    file, number = _C.users_line()
    return Line(os.fsdecode(file), number)


def are_lines_requested() -> bool:
    return _line_requests > 0


def request_lines(change: int = 1) -> None:
    global _line_requests
    with _changing:
        _line_requests += change
        _C.find_origins(_has_scopes, _line_requests > 0)


@contextlib.contextmanager
def lines() -> Iterator[None]:
    """Ops that are recorded in the block carry `loc("op"("file":line:0))`. A backward op has its forward op's line."""
    request_lines()
    try:
        yield
    finally:
        request_lines(-1)


@contextlib.contextmanager
def at(line: Line) -> Iterator[None]:
    """Gives this thread's ops a line other than the one that is running."""
    outer = _C.set_line(os.fsencode(line.file), line.number)
    try:
        yield
    finally:
        _C.set_line(*outer)


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    global _has_scopes
    if not _has_scopes:
        # For good, since the backward ops of a scope come after it has ended.
        _has_scopes = True
        request_lines(0)
    outer = _C.set_scope(b"")
    _C.set_scope(b"/".join(filter(None, (outer, name.encode(errors="backslashreplace")))))
    try:
        yield
    finally:
        _C.set_scope(outer)
