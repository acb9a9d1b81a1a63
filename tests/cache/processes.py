"""Fresh processes at little cost: one interpreter imports PyTorch, never uses the device, and forks for each."""

import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from typing import NamedTuple

# A child ends as a script does, with its exit handlers. Its parent is there only to write down how it ended.
PARENT = """
import gc, json, os, pathlib, signal, sys, torch
gc.freeze()
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for request in sys.stdin:
    code, environment, stem = json.loads(request)
    if os.fork():
        continue
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if child := os.fork():
        print(child, flush=True)
        pathlib.Path(stem + ".part").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
        os.rename(stem + ".part", stem + ".status")
        os._exit(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(environment)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(stem + suffix, os.O_WRONLY | os.O_CREAT), descriptor)
    exec(compile(code, "job.py", "exec"), {})
    break
"""

# Two steps of one program, which updates its input in place.
JOB = """
import json, torch
x = torch.arange(6.0).to("tpu")
for _ in range(2):
    total = x.mul_(2).sum().item()
assert total == 60 and x.tolist() == [0, 4, 8, 12, 16, 20]
print(json.dumps(torch.tpu.stats()))
"""

# Its compile takes many seconds.
LONG_WORK = """
import torch
x = torch.ones(4, 1200).to("tpu")
total = sum(torch.ones(4, n + 2).to("tpu").cumsum(1).softmax(1).max() for n in range(100))
"""


class Outcome(NamedTuple):
    compiled: int
    loaded: int
    warnings: list[str]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Process:
    def __init__(self, pid, stem):
        self._pid = pid
        self._stem = stem

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)

    def wait(self):
        """Returns the exit status and the two outputs."""
        status, out, err = (self._stem.with_suffix(suffix) for suffix in (".status", ".out", ".err"))
        wait_for(status.exists)
        return int(status.read_text()), out.read_text(), err.read_text()

    def outcome(self):
        status, out, err = self.wait()
        assert status == 0, err
        stats = json.loads(out)
        warnings = [line for line in err.splitlines() if "runs on XLA's CPU plugin" not in line]
        return Outcome(stats["compilations"], stats["disk_hits"], warnings)


class Processes:
    def __init__(self, folder):
        self._stems = (folder / str(number) for number in itertools.count())
        self._parent = subprocess.Popen(
            [sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._parent.__exit__(None, None, None)

    def start(self, *code, **environment):
        stem = next(self._stems)
        variables = {name: str(value) for name, value in environment.items()}
        request = ["\n".join(map(textwrap.dedent, code)), variables, str(stem)]
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        return Process(int(self._parent.stdout.readline()), stem)

    def start_job(self, before="", **environment):
        return self.start(before, JOB, **environment)


def entries(folder):
    return sorted(folder.glob("*.executable"))


def assert_warns_once(outcome, words, compiled=1):
    assert outcome.compiled == compiled
    assert len(outcome.warnings) == 1, outcome.warnings
    assert words in outcome.warnings[0]
