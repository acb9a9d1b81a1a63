"""Runs the examples in this process. As a script, it runs each command line in a JSON list, for torchrun."""

import contextlib
import importlib
import io
import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"

TINY = {
    "mingpt": "--steps=6 --layers=1 --width=16 --context=16 --sample=8",
    "llama": "--tokens=3 --steps=3 --context=8 --batch-size=32 --learning-rate=0.01 --prompt=the",
    "qwen": "--steps=3 --layers=1 --width=32 --context=8 --batch-size=4 --sample=2 --temperature=0",
    "finetune": "--steps=6 --save-every=2 --batch-size=3 --tokens=2 --learning-rate=0.02",
    "resnet": "--steps=4 --batch-size=16 --size=8 --learning-rate=0.02",
    "dlrm": "--steps=5 --batch-size=32 --samples=400 --tables=3 --rows=10 --width=4 --learning-rate=0.05",
    "unet": "--steps=3 --batch-size=4 --samples=20 --size=8 --width=4 --levels=1",
}


def module(name):
    """One of the modules that the examples share."""
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return importlib.import_module(name)


def run(name, *arguments, tiny=True):
    """What the example prints."""
    path = str(EXAMPLES / f"{name}.py")
    command = [path, *(TINY[name].split() if tiny else []), *map(str, arguments)]
    torch.tpu.reset_stats()
    with (
        mock.patch.object(sys, "argv", command),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


def figure(name, output):
    return float(re.search(rf"{name} ([\d.]+\d)", output)[1])


def assert_same_result(output, on_cpu, name="held-out loss", tolerance=1e-3):
    assert re.search(r" [1-9]\d* executions, 0 CPU fallbacks$", output), output
    assert figure(name, output) == pytest.approx(figure(name, on_cpu), rel=tolerance)


def run_on_both(name, *arguments, measure="held-out loss", tolerance=1e-3):
    outputs = run(name, *arguments), run(name, *arguments, "--device=cpu")
    assert_same_result(*outputs, measure, tolerance)
    return outputs


if __name__ == "__main__":
    outputs = [run(*command) for command in json.loads(sys.argv[1])]
    if torch.distributed.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(outputs))
