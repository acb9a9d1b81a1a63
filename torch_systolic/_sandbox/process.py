"""Calls a function in a confined process.

The caller forks a supervisor, and the supervisor forks the worker that makes the call. The supervisor stays outside the
confinement. It is the worker's proxy, and its tracer where there is no overlay. When the worker or the caller ends, it
kills whatever the worker started and cleans up. It has a session of its own, so that it survives what kills the caller.
"""

import contextlib
import functools
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from torch_systolic._sandbox import landlock, linux, overlay, proxy, scratch
from torch_systolic._sandbox.certificates import Signer
from torch_systolic._sandbox.downloads import Downloads, cache_folders
from torch_systolic._sandbox.journal import Journal, UnconfinedError
from torch_systolic._sandbox.redirects import Redirects
from torch_systolic._sandbox.rules import Places, Rules
from torch_systolic._sandbox.tracer import Tracer

Result = TypeVar("Result")
# In the first two ways, writes go to scratch space. In the last they are refused.
Way = Literal["overlay", "landlock", "tracer"]

_MOST_MESSAGE_BYTES = 1 << 22


class Confinement(NamedTuple):
    way: Way
    journal: Journal


class WorkerDiedError(RuntimeError):
    pass


def call(
    function: Callable[[Confinement], Result], *, real: Sequence[str], likely: Sequence[str], passes_ctrl_c: bool
) -> Result:
    """Returns or raises what `function` does, which must be fit to pickle. The worker runs no exit handlers.

    The folders `real` take writes as usual. `likely` are paths under which the function may well write. Ctrl-C goes to
    the worker with `passes_ctrl_c`, and otherwise kills it.
    """
    _flush()
    with open(os.memfd_create("outcome"), "w+b", buffering=0) as outcome:
        its_end, lifeline = os.pipe()

        def supervise() -> None:
            os.close(lifeline)
            _Supervisor(function, real, likely, outcome.fileno()).run(its_end)

        supervisor = _fork(supervise)
        os.close(its_end)
        try:
            while not _has_ended(supervisor, passes_ctrl_c):
                os.killpg(supervisor, signal.SIGINT)
        finally:
            os.close(lifeline)
            os.waitpid(supervisor, 0)
        outcome.seek(0)
        if not (pickled := outcome.read()):
            raise WorkerDiedError("the dry run's supervisor was killed")
    result: Result
    result, error = pickle.loads(pickled)
    if error is not None:
        raise error
    return result


def _has_ended(process: int, survives_ctrl_c: bool) -> bool:
    try:
        os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
    except KeyboardInterrupt:
        if survives_ctrl_c:
            return False
        raise
    return True


class _Supervisor:
    def __init__(
        self, function: Callable[[Confinement], object], real: Sequence[str], likely: Sequence[str], outcome: int
    ) -> None:
        self._function, self._real, self._outcome = function, real, outcome
        self._caches = cache_folders()
        self._likely = [*likely, os.path.expanduser("~"), tempfile.gettempdir(), *self._caches]
        self._journal, self._downloads = Journal(), Downloads()

    def run(self, lifeline: int) -> None:
        os.setsid()
        self._on_ctrl_c = signal.signal(signal.SIGINT, signal.SIG_IGN)
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        try:
            with scratch.folder() as self._scratch, contextlib.ExitStack() as tidying:
                self._signer = Signer(os.path.join(self._scratch, "certificates"))
                try:
                    status = self._run_on_overlay(lifeline, tidying)
                    if status is None:
                        status = self._run_traced(lifeline, tidying)
                finally:
                    _kill_descendants()
            if not os.fstat(self._outcome).st_size:
                code = os.waitstatus_to_exitcode(status)
                how = f"exited with {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
                raise WorkerDiedError(f"the script's process {how}")
        except (OSError, UnconfinedError, WorkerDiedError) as error:
            self._tell(None, error if isinstance(error, RuntimeError) else UnconfinedError(f"no dry run: {error}"))

    def _run_on_overlay(self, lifeline: int, tidying: contextlib.ExitStack) -> int | None:
        """The worker's wait status, or None if it could have no overlay."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

        def confine() -> Way | None:
            with theirs:
                try:
                    layers, covered = overlay.enter(self._scratch, self._real, self._likely)
                except OSError:
                    return None
                with socket.create_server(("127.0.0.1", 0)) as listener:
                    proxy.send_clients_to(listener.getsockname()[1], self._signer.certificate)
                    cached = {name: path for name, path in covered.items() if any(_overlaps(path, self._caches))}
                    socket.send_fds(theirs, [pickle.dumps(cached)], [layers, listener.fileno()])
                os.close(layers)
            return "overlay"

        with ours:
            worker = self._start_worker(confine)
            theirs.close()
            message, descriptors, _, _ = socket.recv_fds(ours, _MOST_MESSAGE_BYTES, 2)
        if not message:
            os.waitpid(worker, 0)
            return None
        layers, listener = descriptors
        for name, path in pickle.loads(message).items():
            for folder in _overlaps(path, self._caches):
                written = os.path.join(f"/proc/self/fd/{layers}", name, os.path.relpath(folder, path))
                tidying.callback(self._downloads.copy_out, written, folder)
        self._attend(worker, lifeline, socket.socket(fileno=listener))
        while (ended := os.waitpid(-1, linux.WAIT_FOR_OWN))[0] != worker:
            pass
        return ended[1]

    def _run_traced(self, lifeline: int, tidying: contextlib.ExitStack) -> int:
        """Landlock can only refuse, so the tracer redirects what it would."""
        listener, shadow = socket.create_server(("127.0.0.1", 0)), os.path.join(self._scratch, "shadow")
        port, has_landlock = listener.getsockname()[1], landlock.is_available()
        os.mkdir(shadow)
        go, traced = os.pipe()

        def confine() -> Way | None:
            listener.close()
            os.close(traced)
            if has_landlock:
                landlock.restrict([shadow, *self._real])
            if not os.read(go, 1):
                return None
            proxy.send_clients_to(port, self._signer.certificate)
            return "landlock" if has_landlock else "tracer"

        worker = self._start_worker(confine)
        judge: Redirects | Rules
        if has_landlock:
            judge = Redirects(shadow, self._real, Rules(worker, Places([shadow, *self._real]), self._journal, port))
            for folder in self._caches:
                tidying.callback(self._downloads.copy_out, shadow + folder, folder)
        else:
            temporary = [os.path.realpath(folder) for folder in (tempfile.gettempdir(), "/dev/shm")]
            judge = Rules(worker, Places(self._real, temporary, self._caches), self._journal, port)
            tidying.callback(judge.remove_made, self._downloads)
        try:
            tracer = Tracer(worker, judge.judge, kills_if_killed=True)
        except OSError as error:
            raise UnconfinedError(
                f"this system lets a dry run have neither an overlay mount nor ptrace ({error.strerror}), so it "
                "could not protect your files. Allow user namespaces or ptrace, or plan without --dry"
            ) from None
        self._attend(worker, lifeline, listener)
        os.write(traced, b"\n")
        while (status := tracer.step()) is None:
            pass
        return status

    def _attend(self, worker: int, lifeline: int, listener: socket.socket) -> None:
        def kill(*_: object) -> None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)

        def kill_after_caller() -> None:
            os.read(lifeline, 1)
            kill()

        signal.signal(signal.SIGTERM, kill)
        threading.Thread(target=kill_after_caller, daemon=True).start()
        proxy.Proxy(listener, self._signer, self._journal, self._downloads)

    def _start_worker(self, confine: Callable[[], Way | None]) -> int:
        return _fork(functools.partial(self._work, confine))

    def _work(self, confine: Callable[[], Way | None]) -> None:
        if (way := confine()) is None:
            return
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, self._on_ctrl_c)
        worker = os.getpid()
        outcome: tuple[object, BaseException | None]
        try:
            outcome = self._function(Confinement(way, self._journal)), None
        except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001  (the caller raises it)
            # Pickling drops its frames.
            error.add_note(f"In the confined process:\n{traceback.format_exc()}")
            outcome = None, error
        # A fork that the script made may come back here too.
        if os.getpid() == worker:
            self._tell(*outcome)

    def _tell(self, result: object, error: BaseException | None) -> None:
        os.pwrite(self._outcome, pickle.dumps((result, error)), 0)


def _overlaps(path: str, folders: Sequence[str]) -> Iterator[str]:
    """What lies both under `path` and under one of the folders."""
    for folder in folders:
        if scratch.is_within(folder, path) or scratch.is_within(path, folder):
            yield max(folder, path, key=len)


def _fork(body: Callable[[], None]) -> int:
    if child := os.fork():
        return child
    try:
        body()
    except BaseException:  # noqa: BLE001  (the child must not return into its parent's code)
        traceback.print_exc()
    finally:
        _flush()
        os._exit(0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    with contextlib.suppress(OSError):
        linux.call("fflush", None)


def _kill_descendants() -> None:
    """A subreaper inherits the children of each child that it kills."""
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG | linux.WAIT_FOR_ALL)[0]:
                pass
            for status in Path("/proc").glob("[0-9]*/stat"):
                with contextlib.suppress(OSError):
                    if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(status.parent.name), signal.SIGKILL)
            time.sleep(0.005)
