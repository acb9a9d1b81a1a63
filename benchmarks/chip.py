"""What a steady training step would cost, by the TPU compiler or else by our own estimate. Nothing runs on a TPU."""

import contextlib
import gzip
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import engines, stablehlo, workloads
from benchmarks.process import Worker
from torch_systolic import _C, plan
from torch_systolic._host import libtpu
from torch_systolic._host.slices import find_target
from torch_systolic._runtime import events, origins
from torch_systolic.plan._costs import Costs
from torch_systolic.plan._dry import dry_run
from torch_systolic.plan._roofline import roofline, seconds_of

WITH_REFERENCES = ("mlp", "gpt2", "qwen3", "resnet18")


@contextlib.contextmanager
def as_on_a_tpu() -> Iterator[None]:
    """With the matmul precision that JAX has by default."""
    torch.tpu.init()
    _C.set_lowers_for_tpu(True)
    try:
        with dry_run(), torch.tpu.precision(torch.tpu.Precision.DEFAULT), torch.tpu.size_buckets(False):
            yield
    finally:
        _C.set_lowers_for_tpu(False)


def steady_launches(workload: str) -> list[tuple[str, int, Costs]]:
    """For each launch of the third step: its StableHLO, its arguments' bytes, and our own estimate of it."""
    seen: list[events.Event] = []
    with as_on_a_tpu(), contextlib.ExitStack() as stack:
        estimator = _C.Estimator()
        stack.callback(estimator.stop)
        stack.enter_context(origins.lines())
        torch.manual_seed(0)
        build = workloads.qwen3_full if workload == "qwen3-0.6b" else workloads.TRAINING[workload]
        step = engines.training(build(), "tpu", free_gradients=True)
        step()
        step()
        with events.observe(seen.append):
            step()
        launches = [event for event in seen if isinstance(event, events.Launch)]
        return [
            (one.program.stablehlo(), one.argument_bytes, Costs.of(estimator.rows(one.program) or ()))
            for one in launches
        ]


def steady_programs(workload: str) -> list[str]:
    return [text for text, _, _ in steady_launches(workload)]


def jax_program(workload: str, references: Path | None) -> str:
    if references:
        return gzip.decompress((references / f"{workload}.mlir.gz").read_bytes()).decode()
    with Worker(workload, "jax") as worker:
        return str(worker.ask("program")["stablehlo"])


def price(compiler: plan.Compiler, programs: list[str]) -> dict[str, Any]:
    estimates = [compiler.compile(program) for program in programs]
    return {
        "cycles": sum(one.estimated_cycles for one in estimates),
        "peak bytes": max(one.peak_bytes for one in estimates),
        "bytes accessed": sum(one.bytes_accessed for one in estimates),
        "flops": sum(one.flops for one in estimates),
    }


def estimate(programs: list[tuple[int, Costs]], tpu: str) -> dict[str, Any]:
    generation = find_target(tpu).generation
    return {
        "cycles": round(sum(roofline(one.kernels, generation).seconds for _, one in programs) * generation.clock_hz),
        "peak bytes": max(argument_bytes + one.working_bytes for argument_bytes, one in programs),
        "bytes accessed": sum(one.bytes_moved for _, one in programs),
        "flops": sum(one.flops for _, one in programs),
    }


def measure(workload: str, tpu: str, with_jax: bool, references: Path | None, quick: bool) -> Iterator[dict[str, Any]]:
    theirs = {"jax": jax_program(workload, references)} if with_jax and workload in WITH_REFERENCES else {}
    if quick or not libtpu.is_installed():
        source = "our own estimate"
        # Both are read from their text, as one program, so that the same rules price them.
        texts = {"tpu": steady_programs(workload)} | {name: [text] for name, text in theirs.items()}
        prices = {name: estimate(list(map(stablehlo.estimate, some)), tpu) for name, some in texts.items()}
    else:
        source = "the TPU compiler"
        with plan.Compiler(tpu) as compiler:
            prices = {"tpu": price(compiler, steady_programs(workload))}
            prices |= {name: price(compiler, [text]) for name, text in theirs.items()}
    for engine, figures in prices.items():
        base = prices.get("jax")
        ratios = {
            f"{name} ratio": round(figures[name] / base[name], 3) if base else "" for name in ("cycles", "peak bytes")
        }
        yield {"workload": workload, "engine": engine, "source": source, **figures, **(ratios if with_jax else {})}


def costliest(workload: str, tpu: str, count: int) -> Iterator[dict[str, Any]]:
    """By our own estimate, of the launches that would really run, and by op."""
    generation = find_target(tpu).generation
    seconds: dict[str, float] = defaultdict(float)
    moved: dict[str, float] = defaultdict(float)
    for kernel in (kernel for _, _, costs in steady_launches(workload) for kernel in costs.kernels):
        seconds[kernel.result.op] += seconds_of(kernel, generation)
        moved[kernel.result.op] += kernel.runs * kernel.bytes
    for op in sorted(seconds, key=seconds.__getitem__, reverse=True)[:count]:
        share = f"{seconds[op] / sum(seconds.values()):.1%}"
        yield {
            "workload": workload,
            "op": op,
            "ms": round(seconds[op] * 1e3, 2),
            "share": share,
            "GB": round(moved[op] / 1e9, 2),
        }
