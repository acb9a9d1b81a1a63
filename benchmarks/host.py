"""What the host spends. On a chip that is the limit, since the device runs while the next step is recorded."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import engines, workloads

_OPS: dict[str, Callable[[Tensor], Tensor]] = {
    "x + x": lambda x: x + x,
    "x * 2.5": lambda x: x * 2.5,
    "x.sin()": lambda x: x.sin(),
    "x @ x": lambda x: x @ x,
    "x.sum(1)": lambda x: x.sum(1),
    "x.softmax(1)": lambda x: x.softmax(1),
    "gelu(x)": F.gelu,
    "layer_norm(x)": lambda x: F.layer_norm(x, (2,)),
}
_CALLS = 200


def _microseconds(op: Callable[[Tensor], Tensor], x: Tensor) -> float:
    torch.tpu.synchronize()
    began = time.perf_counter()
    for _ in range(_CALLS):
        op(x)
    return (time.perf_counter() - began) / _CALLS * 1e6


def recording() -> Iterator[dict[str, Any]]:
    """Recording one op, against the CPU's computing it over 4 elements."""
    inputs = torch.randn(2, 2), torch.randn(2, 2).to("tpu")
    for name, op in _OPS.items():
        rounds = [[_microseconds(op, x) for x in inputs] for _ in range(200)]
        cpu, tpu = map(statistics.median, zip(*rounds, strict=True))
        yield {"op": name, "cpu µs": round(cpu, 2), "recording µs": round(tpu, 2), "ratio": round(tpu / cpu, 2)}


class _OpCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **(kwargs or {}))


def launching() -> Iterator[dict[str, Any]]:
    """Finding a forward and backward pass in the cache and launching it, as the model grows."""
    for depth in (8, 80):
        task = workloads.mlp(depth)
        model = task.model.to("tpu")
        batch = [tensor.to("tpu") for tensor in task.batch]
        with _OpCount() as ops:
            task.loss(model, *batch).backward()
        recorded, launched = [], []
        for _ in range(100):
            model.zero_grad()
            torch.tpu.synchronize()
            began = time.thread_time()
            task.loss(model, *batch).backward()
            middle = time.thread_time()
            # Starts the pending work and does not wait for it.
            torch.tpu.current_stream().query()
            launched.append(time.thread_time() - middle)
            recorded.append(middle - began)
        yield {
            "layers": depth,
            "ops": ops.count,
            "recording µs an op": round(statistics.median(recorded) / ops.count * 1e6, 2),
            "launching µs an op": round(statistics.median(launched) / ops.count * 1e6, 2),
        }


def _in_turns(calls: dict[str, Callable[[], object]], turns: int = 30) -> dict[str, dict[str, float]]:
    """Each call's launches, and the medians of the calling thread's time and of the time until the device is done."""
    samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            torch.tpu.reset_stats()
            began, thread_began = time.perf_counter(), time.thread_time()
            kept = call()
            torch.tpu.current_stream().query()
            host = time.thread_time() - thread_began
            torch.tpu.synchronize()
            samples[name].append((torch.tpu.stats()["executions"], host * 1e3, (time.perf_counter() - began) * 1e3))
            del kept
    columns = ("launches", "host ms", "wall ms")
    return {
        name: {
            column: round(statistics.median(values), 2)
            for column, values in zip(columns, zip(*rows, strict=True), strict=True)
        }
        for name, rows in samples.items()
    }


def _decoding(model: Any, wrap: Callable[[Any], Any]) -> Callable[[], Tensor]:
    from transformers import StaticCache

    cache, token = StaticCache(model.config, max_cache_len=64), torch.zeros(1, 1, dtype=torch.long).to("tpu")

    @wrap
    @torch.no_grad()
    def next_token() -> Tensor:
        return token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    return next_token  # type: ignore[no-any-return]


def deep_model() -> Iterator[dict[str, Any]]:
    """A forward pass, a token and a training step of 32 narrow layers, with and without `torch.tpu.capture`."""
    model, (tokens,), _ = workloads.qwen3_narrow()
    model, tokens = model.to("tpu").eval(), tokens.to("tpu")

    @torch.no_grad()
    def forward(tokens: Tensor) -> Any:
        return model(tokens, use_cache=False).logits

    captured = torch.tpu.capture(forward)
    jobs: dict[str, dict[str, Callable[[], object]]] = {
        "forward pass": {"no": lambda: forward(tokens), "yes": lambda: captured(tokens)},
        "token": {"no": _decoding(model, lambda step: step), "yes": _decoding(model, torch.tpu.capture)},
        "training step": {
            "no": engines.training(workloads.qwen3_narrow(), "tpu", free_gradients=True),
            "yes": engines.captured_training(workloads.qwen3_narrow()),
        },
    }
    for job, calls in jobs.items():
        for is_captured, figures in _in_turns(calls).items():
            yield {"32 layers": job, "captured": is_captured, **figures}


def checked_step() -> Iterator[dict[str, Any]]:
    """What it costs a step that an index is checked on the device, and that its writes are conditional on that."""
    for name in ("mlp", "gpt2"):
        task = workloads.TRAINING[name]()

        def loss(model: Any, first: Tensor, *rest: Tensor, task: workloads.Task = task) -> Tensor:
            shuffled = first[torch.rand(len(first), device="tpu").argsort()]
            return task.loss(model, shuffled, *rest)

        step = engines.training(task._replace(loss=loss), "tpu")

        def unchecked(step: Callable[[], float] = step) -> float:
            with torch.tpu.index_checks(False):
                return step()

        for is_checked, figures in _in_turns({"no": unchecked, "yes": step}).items():
            yield {"step": name, "checked": is_checked, **figures}
