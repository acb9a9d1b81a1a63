"""The TPU compiler, in a process of its own.

There it can be interrupted, can crash, and can have the environment that it needs, with no harm to the user's process.
"""

import functools
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from torch_systolic._host import libtpu
from torch_systolic._host.slices import find_target
from torch_systolic.plan import _hlo, _loops
from torch_systolic.plan._products import products_in

_WORKER = "torch_systolic.plan._worker"


@dataclass
class Estimate:
    """What the compiler says of one run of a program on one device."""

    # In bytes of HBM: "argument", "output", "alias", "temp", "code" and "peak".
    memory: dict[str, int]
    costs: dict[str, float] = field(repr=False)
    optimized_program: bytes = field(repr=False)

    @functools.cached_property
    def hlo(self) -> _hlo.Module:
        """The optimised program. `str()` lists it."""
        return _hlo.Module(self.optimized_program)

    @functools.cached_property
    def runs(self) -> _loops.Runs:
        return _loops.Runs(self.hlo.entry)

    @property
    def peak_bytes(self) -> int:
        return self.memory["peak"]

    @property
    def allocated_bytes(self) -> int:
        """What a run takes from the device. Gaps between temporaries can make it more than the peak."""
        return self.memory["argument"] + self.memory["output"] - self.memory["alias"] + self.memory["temp"]

    @property
    def flops(self) -> int:
        """XLA counts a loop's body once, so the matrix products of its other iterations are added."""
        repeats = sum((times - 1) * flops for step, times in self.runs.counts.items() for flops, _ in products_in(step))
        return max(0, round(self.costs.get("flops", 0))) + repeats

    @property
    def matrix_unit_flops(self) -> int:
        """Of the matrix products alone, with each of the bfloat16 passes that precise float32 takes."""
        steps = self.runs.counts.items()
        return sum(times * flops * passes for step, times in steps for flops, passes in products_in(step))

    @property
    def bytes_accessed(self) -> int:
        """A loop's body counts once."""
        return max(0, round(self.costs.get("bytes accessed", 0)))

    @property
    def estimated_cycles(self) -> int:
        return sum(step.cycles * times for step, times in self.runs.counts.items())

    @property
    def unestimated_bytes(self) -> int:
        """What is written by the steps that the compiler gives no cycles: gathers, scatters and changes of layout."""
        steps = self.runs.counts.items()
        return sum(times * sum(one.bytes for one in step.results) for step, times in steps if step.is_unestimated)


class Compiler:
    """Compiles StableHLO for a TPU, such as "v6e", "v5p-8" or "v6e:2x4". Use it from one thread at a time."""

    def __init__(self, tpu: str) -> None:
        self.target = find_target(tpu)
        libtpu.library_path()
        self._start()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (close() closes it)
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # -P, or a user's torch.py in the working directory would be imported.
            command = [sys.executable, "-P", "-m", _WORKER, self.target.name, str(theirs.fileno())]
            # In a session of its own, it outlives the Ctrl-C that ends a planned script.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._device: dict[str, Any] | None = None

    @property
    def device(self) -> dict[str, Any]:
        """libtpu's description of the device, with "kind" and "device_memory_bytes_limit"."""
        if self._device is None:
            self._device = self._receive()
        return self._device

    @property
    def hbm_bytes(self) -> int:
        return int(self.device["device_memory_bytes_limit"])

    def compile(self, stablehlo: str, options: Mapping[str, bool | int | float | str] | None = None) -> Estimate:
        """Raises torch.OutOfMemoryError for a program that cannot fit, and RuntimeError for one that is refused."""
        # The program before may have crashed it.
        if self._process.poll() is not None:
            self.close()
            self._start()
        _ = self.device
        self._connection.send((stablehlo, dict(options or {})))
        return Estimate(*self._receive())

    def _receive(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            self._log.seek(0)
            ending = self._log.read()[-2000:].decode(errors="replace")
            raise RuntimeError(f"the TPU compiler ended with status {status}:\n{ending}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def compile_for(tpu: str, stablehlo: str, options: Mapping[str, bool | int | float | str] | None = None) -> Estimate:
    """Compiles one program. For several, a Compiler saves starting libtpu each time."""
    with Compiler(tpu) as compiler:
        return compiler.compile(stablehlo, options)
