"""A user's folders, a server on loopback, and code that runs confined among them."""

import contextlib
import functools
import http.server
import os
import stat
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from tests.sandbox.systems import ORDINARY_USER

ROOT = Path(__file__).parents[2]
# The sandbox needs no PyTorch, which would take most of a test's time. An ordinary user may not be able to read the
# interpreter's files, so all is imported first.
_START = f"""
import ctypes, encodings.idna, mmap, multiprocessing, multiprocessing.popen_fork, multiprocessing.synchronize, os
import shutil, signal, socket, sqlite3, subprocess, sys, tempfile, threading, time, types, urllib.request
from pathlib import Path
sys.modules["torch_systolic"] = package = types.ModuleType("torch_systolic")
package.__path__ = [{str(ROOT / "torch_systolic")!r}]
sys.path.append({str(ROOT)!r})
from tests.sandbox import systems
from torch_systolic._sandbox import block, process
system, before, code, after = sys.argv[1:]
systems.become("overlay" if system == "block" else system)
exec(before)
if system == "block":
    with block.confined([]) as refusals:
        exec(code)
else:
    def work(confinement):
        assert confinement.way == system.replace("user", "overlay"), confinement.way
        exec(code, globals())
        return confinement.journal.refusals()
    refusals = process.call(work, real=[], likely=[], passes_ctrl_c=True)
exec(after)
"""


@functools.cache
def _allows_mounts():
    command = ["unshare", "-rmn", "mount", "-t", "tmpfs", "none", ROOT / "tests"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def require(system):
    if system in ("overlay", "user") and not _allows_mounts():
        pytest.skip("this system allows no mounts in a user namespace")


class Home:
    """It has a working directory, a cache and a temporary folder."""

    def __init__(self, path):
        self.path = path
        self.work, self.cache, self.temporary = (path / name for name in ("work, with: signs", ".cache", "tmp"))
        for folder in (self.work, self.cache, self.temporary):
            folder.mkdir()
        path.chmod(0o755)

    def environment(self, **more):
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_", "TORCH_HOME"))}
        return kept | {"HOME": str(self.path), "TMPDIR": str(self.temporary), "no_proxy": "127.0.0.1"} | more

    def give_to_user(self):
        for path in (self.path, *self.path.rglob("*")) if os.geteuid() == 0 else ():
            os.lchown(path, ORDINARY_USER, ORDINARY_USER)

    def start(self, system, code, before="", after="", **variables):
        require(system)
        parts = map(textwrap.dedent, (before, code, after))
        return subprocess.Popen(
            [sys.executable, "-S", "-B", "-c", _START, system, *parts],
            cwd=self.work,
            env=self.environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, **options):
        child = self.start(*arguments, **options)
        output, errors = child.communicate(timeout=300)
        assert child.returncode == 0, errors
        return output

    def state(self):
        """The names under it, with their modes, and the files' dates and contents."""

        def of(path):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode):
                return status.st_mode, status.st_mtime_ns, status.st_nlink, path.read_bytes()
            return status.st_mode, path.is_symlink() and os.readlink(path)

        return {str(path.relative_to(self.path)): of(path) for path in self.path.rglob("*")}


@contextlib.contextmanager
def server(answer, context=None):
    """`answer` gives the headers and body for a method and path. Yields the address and the requests that came."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            requests.append((self.command, self.path))
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers, body = answer(self.command, self.path)
            self.send_response(200)
            for header in ({"Content-Length": len(body)} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_PUT = do_DELETE = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        if context:
            listening.socket = context.wrap_socket(listening.socket, server_side=True)
        threading.Thread(target=listening.serve_forever, args=[0.01]).start()
        try:
            yield f"{'https' if context else 'http'}://127.0.0.1:{listening.server_port}", requests
        finally:
            listening.shutdown()
