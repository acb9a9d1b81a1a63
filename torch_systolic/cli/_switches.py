"""The switches of `systolic selftest`. Each is a default that a user can turn off, and has a step that depends on it.

The step is checked against the CPU and timed, with the default on and with it off.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_systolic import _C, tpu
from torch_systolic._host import environment, formatting
from torch_systolic._runtime import modes
from torch_systolic.cli import _checks

_Step = Callable[[], list[Tensor]]
_MakeStep = Callable[[str], _Step]

# An optimizer's second step is another program than its first.
_CHECKED_STEPS = 2
_TIMED_STEPS = 3
# These have variables of their own. TORCH_TPU_DISABLE takes the other names.
_VARIABLES = {"shared_blocks": "TORCH_TPU_SHARED_BLOCKS", "patch_cpu_plugin": "TORCH_TPU_PATCH_CPU_PLUGIN"}


class _Switch(NamedTuple):
    make_step: _MakeStep
    tolerance: float
    # For a default that works round a fault of XLA's, the check that shows that fault.
    guarded_check: str | None


SWITCHES: dict[str, _Switch] = {}


def run(name: str) -> str:
    """Raises if the step is wrong either way, and otherwise gives its times."""
    if name == "patch_cpu_plugin" and _C.platform() != "cpu":
        return "it applies only to the CPU plugin"
    is_on = environment.flag(_VARIABLES[name], default=True) if name in _VARIABLES else modes.is_enabled(name)
    # Whoever has turned a default off may have done so because it hangs or crashes.
    trials = {"on": _trial} if is_on else {}
    trials["off"] = _trial_in_child if name == "patch_cpu_plugin" and is_on else _trial_when_off
    verdicts, has_failed = [], False
    for state, trial in trials.items():
        try:
            verdicts.append(f"{state} {trial(name)}")
        except Exception as error:  # noqa: BLE001  (whether the other state works is what the user needs to know)
            verdicts.append(f"{state}: {formatting.one_line(error)}")
            has_failed = True
    if has_failed:
        raise AssertionError("; ".join(verdicts))
    return "; ".join(verdicts if is_on else [*verdicts, "the environment turns it off"])


def _trial(name: str) -> str:
    make_step, tolerance, _ = SWITCHES[name]
    results = {}
    for device in ("cpu", "tpu"):
        torch.manual_seed(0)
        tpu.reset_stats()
        step = make_step(device)
        results[device] = [one.detach().to("cpu", copy=True) for _ in range(_CHECKED_STEPS) for one in step()]
    _checks.compare(results["tpu"], results["cpu"], tolerance)
    return f"{min(_seconds_of(step) for _ in range(_TIMED_STEPS)) * 1000:.1f} ms"


def _seconds_of(step: _Step) -> float:
    began = time.perf_counter()
    # Work that no tensor holds is never run.
    _results = step()
    tpu.synchronize()
    return time.perf_counter() - began


def _turned_off(name: str) -> contextlib.AbstractContextManager[None]:
    if name == "patch_cpu_plugin":
        return contextlib.nullcontext()
    return tpu.shared_blocks(False) if name == "shared_blocks" else tpu.disabled(name)


def _trial_when_off(name: str) -> str:
    with _turned_off(name):
        verdict, check = _trial(name), SWITCHES[name].guarded_check
        if check is None:
            return verdict
        try:
            _checks.run(check)
        except AssertionError:
            return f"{verdict}; this compiler needs it, as the check `{check}` then fails"
    return f"{verdict}; the check `{check}` passes without it"


def _trial_in_child(name: str) -> str:
    """For a default that is fixed once the plugin is loaded."""
    # -P, or a user's torch.py in the working directory would be imported.
    command = [sys.executable, "-P", "-m", __name__, name]
    child = subprocess.run(
        command,
        env={**os.environ, _VARIABLES[name]: "0"},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if child.returncode != 0:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"its process ended with status {child.returncode}: {last_line}")
    return child.stdout.strip().rpartition("\n")[2]


def _switch(tolerance: float, guarded_check: str | None = None) -> Callable[[_MakeStep], None]:
    def register(make_step: _MakeStep) -> None:
        SWITCHES[make_step.__name__] = _Switch(make_step, tolerance, guarded_check)

    return register


def _size(without_chip: int, on_chip: int) -> int:
    """A chip needs more work before its time shows beside the host's."""
    return on_chip if tpu.get_device_properties().version else without_chip


def _leaf(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape).to(device, dtype).requires_grad_()


def _both_passes(forward: Callable[[], Tensor], *inputs: Tensor) -> _Step:
    def step() -> list[Tensor]:
        output = forward()
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    return step


def _training(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> _Step:
    def step() -> list[Tensor]:
        loss = F.mse_loss(model(x), x.flip(-1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss]

    return step


@_switch(1e-3, "algebra")
def float_guards(device: str) -> _Step:
    width = _size(64, 1024)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True).to(device)
    return _training(layer, torch.optim.AdamW(layer.parameters()), torch.randn(8, _size(32, 512), width).to(device))


@_switch(1e-5, "overlaps")
def write_barriers(device: str) -> _Step:
    """The update reads the rows that it replaces, so it has a barrier and is right without one."""
    count = _size(256, 16384)
    table, rows = torch.randn(count, 1024).to(device), torch.randperm(count)[: count // 2].to(device)
    return lambda: [table.index_copy_(0, rows, table[rows].tanh())]


@_switch(1e-4, "erf")
def erf_limits(device: str) -> _Step:
    x = _leaf(device, _size(64, 8192), 1024)
    return _both_passes(lambda: F.gelu(x), x)


@_switch(2e-2)
def embedding_bits(device: str) -> _Step:
    weight = _leaf(device, _size(2000, 32000), _size(16, 1024), dtype=torch.bfloat16)
    tokens = torch.randint(len(weight), (len(weight) // 8,)).to(device)
    return _both_passes(lambda: F.embedding(tokens, weight), weight)


@_switch(1e-4)
def expert_loops(device: str) -> _Step:
    unit, width = _size(25, 1000), _size(16, 1024)
    sizes = [5 * unit, 0, unit, 2 * unit]
    x, matrices = _leaf(device, sum(sizes), width), _leaf(device, len(sizes), width, width)
    if device == "cpu":
        return _both_passes(lambda: torch.cat(list(map(torch.mm, x.split(sizes), matrices))), x, matrices)
    return _both_passes(lambda: tpu.ops.ragged_dot(x, matrices, torch.tensor(sizes).to(device)), x, matrices)


@_switch(1e-4)
def tile_search(device: str) -> _Step:
    x = _leaf(device, 1, _size(1, 8), _size(1100, 4096), _size(8, 128))
    return _both_passes(lambda: F.scaled_dot_product_attention(x, x, x, is_causal=True), x)


@_switch(1e-4)
def vocabulary_tiles(device: str) -> _Step:
    width = _size(8, 512)
    x, words = _leaf(device, _size(64, 2048), width), _leaf(device, _size(3000, 32000), width)
    targets = torch.randint(len(words), (len(x),)).to(device)
    # PyTorch has it from 2.13 on.
    loss = getattr(F, "linear_cross_entropy", lambda x, words, targets: F.cross_entropy(x @ words.T, targets))
    return _both_passes(lambda: loss(x / width**0.5, words, targets), x, words)


@_switch(1e-4)
def recurrent_loops(device: str) -> _Step:
    width = _size(16, 512)
    layer, x = nn.LSTM(width, width).to(device), _leaf(device, _size(6, 64), _size(4, 64), width)
    return _both_passes(lambda: layer(x)[0], x, *layer.parameters())


@_switch(1e-4)
def device_corrections(device: str) -> _Step:
    weights = [_leaf(device, 16, 130) for _ in range(_size(2, 32))]
    for weight in weights:
        weight.grad = torch.randn(weight.shape).to(device)
    # The choice is made as a graph is compiled.
    torch.compiler.reset()
    update = torch.compile(torch.optim.AdamW(weights, lr=0.1).step, backend="tpu", disable=device == "cpu")
    return lambda: update() or weights


@_switch(1e-3)
def shared_blocks(device: str) -> _Step:
    width = _size(8, 1024)
    layers = (nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(48))
    model = nn.Sequential(*layers).to(device)
    return _training(model, torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(_size(4, 1024), width).to(device))


@_switch(1e-3)
def patch_cpu_plugin(device: str) -> _Step:
    """Its scratch memory is large enough for malloc to give it back to Linux after each step."""
    model = nn.Sequential(nn.Linear(16, 1024), nn.Tanh(), nn.Linear(1024, 16)).to(device)
    return _training(model, torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(8192, 16).to(device))


if __name__ == "__main__":
    print(_trial(sys.argv[1]))
