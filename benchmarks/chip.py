"""What the TPU compiler estimates for a steady training step. Nothing here runs on a TPU."""

import contextlib
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import engines, workloads
from benchmarks.process import Worker
from torch_systolic import _C, plan
from torch_systolic._runtime import events
from torch_systolic.plan._dry import dry_run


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


def steady_programs(workload: str) -> list[str]:
    """The StableHLO of each launch of the third step."""
    seen: list[events.Event] = []
    with as_on_a_tpu():
        torch.manual_seed(0)
        build = workloads.qwen3_full if workload == "qwen3-0.6b" else workloads.TRAINING[workload]
        step = engines.training(build(), "tpu", free_gradients=True)
        step()
        step()
        with events.observe(seen.append):
            step()
        return [event.program.stablehlo() for event in seen if isinstance(event, events.Launch)]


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


def measure(workload: str, tpu: str, with_jax: bool, references: Path | None) -> Iterator[dict[str, Any]]:
    with plan.Compiler(tpu) as compiler:
        prices = {"tpu": price(compiler, steady_programs(workload))}
        if with_jax and workload in workloads.TRAINING:
            prices["jax"] = price(compiler, [jax_program(workload, references)])
    for engine, figures in prices.items():
        base = prices.get("jax", figures)
        ratios = {f"{name} ratio": round(figures[name] / base[name], 3) for name in ("cycles", "peak bytes")}
        yield {"workload": workload, "engine": engine, **figures, **(ratios if "jax" in prices else {})}
