"""Saves the programs that the TPU compiler has priced, for `python -m benchmarks records FOLDER`.

Run it from a built checkout of commit 8ae7c19, whose package and benchmarks it uses: python THIS_FILE FOLDER RECORD
Each record needs a process of its own, since what an earlier one left on the device would count as its.
"""

import contextlib
import gzip
import importlib
import json
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

SCRIPTS = {
    "llama-8b-forward": (1, "examples/llama3_8b.py forward"),
    "fsdp-8b": (8, "examples/distributed/fully_sharded.py --model 8b --rows 1 --tokens 2048 --steps 2"),
    "fsdp-70b": (256, "examples/distributed/fully_sharded.py --model 70b --rows 1 --tokens 512 --steps 2"),
}

sys.path.insert(0, ".")
events: Any = importlib.import_module("torch_systolic._events")
chip: Any = importlib.import_module("benchmarks.chip")


def attention(tokens: int) -> Any:
    query, key, value, grad = (
        torch.empty(1, heads, tokens, 128, dtype=torch.bfloat16).to("tpu").requires_grad_() for heads in (32, 8, 8, 32)
    )
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return output, torch.autograd.grad(output, (query, key, value), grad)


def script(devices: int, command: str) -> Any:
    rehearsal: Any = importlib.import_module("torch_systolic.distributed")
    sys.argv = command.split()
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    with rehearsal.as_rank_zero(devices) if devices > 1 else contextlib.nullcontext():
        return runpy.run_path(sys.argv[0], run_name="__main__")


def launches(record: str) -> dict[str, int]:
    """Each program's text, with the most that stayed on the device beside it."""
    if record not in SCRIPTS and not record.startswith("attention-"):
        return dict.fromkeys(chip.steady_programs(record), 0)
    seen: list[Any] = []
    with chip.as_on_a_tpu():
        with events.observe(seen.append):
            kept = script(*SCRIPTS[record]) if record in SCRIPTS else attention(int(record.partition("-")[2]))
            torch.get_device_module("tpu").synchronize()
            del kept
        found = sorted((one for one in seen if isinstance(one, events.Launch)), key=lambda one: one.resident_bytes)
        worst = {one.program.key: one for one in found}
        return {one.program.stablehlo(): one.resident_bytes for one in worst.values()}


if __name__ == "__main__":
    folder, name = sys.argv[1:]
    Path(folder, f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(launches(name)).encode()))
