"""Helpers that compare the device with the CPU."""

import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_systolic import _C

needs_linear_cross_entropy = pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 added the function")


def _leaf_on(device, tensor, grad):
    leaf = tensor.detach().to(device, copy=True)
    return leaf.requires_grad_(grad and (leaf.is_floating_point() or leaf.is_complex()))


def _run(device, function, inputs, grad):
    inputs = tree_map_only(torch.Tensor, lambda tensor: _leaf_on(device, tensor, grad), inputs)
    results = function(*inputs)
    leaves = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    if not grad:
        return results, leaves
    outputs = [y for y in tree_leaves(results) if isinstance(y, torch.Tensor) and y.requires_grad]
    source = torch.Generator().manual_seed(0)
    weights = [torch.randn(y.shape, generator=source).to(device, y.dtype) for y in outputs]
    return results, torch.autograd.grad(outputs, [x for x in leaves if x.requires_grad], weights, allow_unused=True)


def assert_matches_cpu(function, *inputs, grad=False, fallback=False, **tolerance):
    """`function` gives the CPU's results on the device with no fallback, and the same gradients or changed inputs."""
    expected = _run("cpu", function, inputs, grad)
    with counted() as counts:
        actual = _run("tpu", function, inputs, grad)
        assert all(y.device.type == "tpu" for y in tree_leaves(actual) if isinstance(y, torch.Tensor))
        actual = tree_map_only(torch.Tensor, torch.Tensor.cpu, actual)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    assert bool(counts["fallbacks"]) == fallback, counts["fallbacks"]
    assert counts["executions"] > 0 or fallback or not _has_elements(actual[0]), "the device ran nothing"


def _has_elements(results):
    return any(isinstance(y, torch.Tensor) and y.numel() > 0 for y in tree_leaves(results))


@contextlib.contextmanager
def counted():
    """Yields a dict that holds the block's statistics once it ends. `programs` counts those that were new."""
    counts = {}
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    yield counts
    counts.update(torch.tpu.stats())
    counts["programs"] = counts["compilations"] + counts["disk_hits"]


@contextlib.contextmanager
def dumped_programs():
    """Yields a list that holds the text of the programs that were new in the block, once it ends."""
    programs = []
    torch.tpu.init()
    torch.tpu.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        _C.set_dump_directory(os.fsencode(folder))
        try:
            yield programs
        finally:
            _C.set_dump_directory(b"")
        programs += [path.read_text() for path in sorted(Path(folder).iterdir())]


def run_python(code, check=True, **environment):
    """Runs code in a fresh interpreter, for what can happen only once in a process."""
    child = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert not check or child.returncode == 0, child.stderr
    return child
