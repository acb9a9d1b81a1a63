"""Device traces for XProf: record with `trace(folder)`, then run `xprof folder`."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_systolic import _C
from torch_systolic._host import protobuf
from torch_systolic._runtime import origins
from torch_systolic.tpu._devices import init, named_devices, synchronize

_running: tuple[_C.Profiler, Path] | None = None


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    """Work that was recorded earlier runs first, and stays out of the trace."""
    global _running
    if _running is not None:
        raise RuntimeError("a trace is already being recorded; call stop_trace() first")
    init()
    _finish_work()
    profiler = _C.Profiler()
    # The layout that XProf looks for. Each process of a job writes a file of its own.
    folder = Path(log_dir, "plugins", "profile", time.strftime("%Y_%m_%d_%H_%M_%S")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    _running = profiler, folder / f"{socket.gethostname()}-{os.getpid()}.xplane.pb"


def stop_trace() -> Path:
    """Runs pending work, and returns the file that the trace was written to."""
    global _running
    if _running is None:
        raise RuntimeError("no trace is being recorded; call start_trace() first")
    (profiler, path), _running = _running, None
    try:
        _finish_work()
    finally:
        # Two traces of one second share a file, as protobuf merges messages that follow each other.
        with path.open("ab") as file:
            file.write(protobuf.without_padding(profiler.stop()))
    return path


@contextlib.contextmanager
def trace(log_dir: str | os.PathLike[str]) -> Iterator[None]:
    start_trace(log_dir)
    try:
        yield
    finally:
        stop_trace()


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Names the ops that this thread records in a `with` block, and their backward ops, in programs and traces."""
    if not isinstance(name, str):
        raise TypeError(f"a scope's name must be a str, not {name!r}")
    if torch.compiler.is_compiling():
        with torch.fx.traceback.annotate({origins.SCOPE_ANNOTATION + name: name}):
            yield
    else:
        with origins.scope(name), torch.profiler.record_function(name.encode(errors="backslashreplace").decode()):
            yield


def _finish_work() -> None:
    for index in named_devices():
        synchronize(index)
