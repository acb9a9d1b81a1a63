"""The process that carries entries to and from the shared tier. It runs as a script, and imports no PyTorch.

A compile holds the runtime's lock, under which no Python may run. In a process of its own, a store that hangs, and the
threads of its client library, cannot harm the program either.

Standard input is a socket. A request is the line `VERB NAME SIZE` and that many bytes:

    fetch    is answered with the entry, which is empty if there is none, and the trouble so far
    add      stores the entry unless there is one
    replace  stores it in any case
    finish   is answered with the trouble, once all is stored

Each part of an answer is its size in 16 hexadecimal digits, and then its bytes.
"""

import concurrent.futures
import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_SLOWEST_BYTES_PER_SECOND = 1 << 20
_LARGEST_ENTRY = 1 << 31
# Importing a client library takes seconds on a busy machine.
_SECONDS_TO_IMPORT = 20


def _within(seconds: float, function: Callable[[], Result]) -> Result:
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:  # noqa: BLE001  (raised again below)
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not concurrent.futures.wait([outcome], seconds).done:
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return outcome.result()


class Store:
    """After one failure to read it is left alone, and after one to write it is only read."""

    def __init__(self, root: str, patience: float) -> None:
        self.trouble = ""
        self._root = root
        self._patience = patience
        self._reads = self._writes = True
        self._opened: Any = None
        self._opening = threading.Lock()

    def open(self) -> None:
        def connect() -> Any:
            import fsspec.core  # type: ignore[import-untyped]

            # The package itself has this name only from 2024.3.
            return fsspec.core.url_to_fs(self._root, use_listings_cache=False)

        with self._opening:
            if self._reads and self._opened is None:
                try:
                    self._opened = _within(self._patience + _SECONDS_TO_IMPORT, connect)
                except Exception as error:  # noqa: BLE001  (each client library has errors of its own)
                    self._give_up(error, reads=False)

    def fetch(self, name: str) -> bytes:
        self.open()
        try:
            size = self._size_of(name) if self._reads else 0
            if 0 < size < _LARGEST_ENTRY:
                return bytes(self._ask(lambda files, path: files.cat_file(path), name, size))
        except FileNotFoundError:
            pass
        except Exception as error:  # noqa: BLE001
            self._give_up(error, reads=False)
        return b""

    def store(self, name: str, entry: bytes, replaces: bool) -> None:
        self.open()
        try:
            if self._writes and (replaces or not self._size_of(name)):
                self._ask(lambda files, path: _write_whole(files, path, entry), name, len(entry))
        except Exception as error:  # noqa: BLE001
            self._give_up(error, reads=self._reads)

    def _size_of(self, name: str) -> int:
        try:
            return int(self._ask(lambda files, path: files.size(path), name) or 0)
        except FileNotFoundError:
            return 0

    def _ask(self, request: Callable[[Any, str], Any], name: str, size: int = 0) -> Any:
        files, folder = self._opened
        path = f"{folder.rstrip('/')}/{name}.executable"
        return _within(self._patience + size / _SLOWEST_BYTES_PER_SECOND, lambda: request(files, path))

    def _give_up(self, error: Exception, reads: bool) -> None:
        self._reads, self._writes = reads, False
        consequence = "adds nothing to it" if reads else "does without it"
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        self.trouble = self.trouble or f"{reason}. This process {consequence}"


def _write_whole(files: Any, path: str, entry: bytes) -> None:
    """In an object store a file appears whole by itself."""
    if "file" not in files.protocol:
        files.pipe_file(path, entry)
        return
    part = f"{path}.{uuid.uuid4().hex}.part"
    files.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        files.pipe_file(part, entry)
        os.replace(part, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(part)


def serve(connection: socket.socket, store: Store) -> None:
    def answer(*parts: bytes) -> None:
        for part in (*parts, store.trouble.encode(errors="backslashreplace")):
            connection.sendall(b"%016x%b" % (len(part), part))

    # What was handed over is stored even if the program has died since.
    with concurrent.futures.ThreadPoolExecutor(1) as uploads, connection.makefile("rb") as requests:
        uploads.submit(store.open)
        while (line := requests.readline()).endswith(b"\n"):
            verb, name, size = line.decode().split()
            entry = requests.read(int(size))
            if verb == "fetch":
                answer(store.fetch(name))
            elif verb == "finish":
                uploads.submit(store.open).result()
                answer()
            elif len(entry) == int(size):
                uploads.submit(store.store, name, entry, verb == "replace")


if __name__ == "__main__":
    try:
        serve(
            socket.socket(fileno=0), Store(os.environ["SHARED_CACHE_ROOT"], float(os.environ["SHARED_CACHE_PATIENCE"]))
        )
    finally:
        # A client library may wait at exit for a request that hangs.
        os._exit(0)
