"""Writes a program out as a script that prints the CPU's results beside the device's."""

import inspect
import re

from tests.fuzz import execute
from tests.fuzz.meshes import DEVICES
from tests.fuzz.program import value_of

MOST_PRINTED_ELEMENTS = 48


def literal(x):
    if not x.numel():
        return f"torch.empty({tuple(x.shape)}, dtype={x.dtype})"
    return f"torch.tensor({x.tolist()}, dtype={x.dtype})"


def _spelled(expression):
    x = value_of(expression)
    return literal(x) if x.numel() <= MOST_PRINTED_ELEMENTS else expression


def script(program):
    rows = ["[" + ", ".join(map(_spelled, row)) + "]" for row in zip(*program.inputs.values(), strict=True)]
    iterations = "".join(f"    {row},\n" for row in rows)
    makers = sorted(set(re.findall(r"\b(sample|indices|distinct_indices)\(", iterations)))
    imports = f"\nfrom tests.fuzz.data import {', '.join(makers)}\n" if makers else ""
    if program.mesh:
        imports += (
            f"\nfrom tests.fuzz.meshes import definite, draw, shard, tame\n\n# Set TORCH_TPU_CPU_DEVICES={DEVICES}.\n"
        )
        imports += f"MESH = {program.mesh}\n"
    rest = f"arguments, {program.leaf_positions()}, {program.marks()}"
    return f"""\
from math import inf, nan

import torch
import torch.nn.functional as F
{imports}

{program.source()}

{inspect.getsource(execute.run)}

iterations = [
{iterations}]
on_device = {"torch.compile(program)" if program.is_compiled else "program"}
for arguments in iterations:
    expected = run(program, {rest}, "cpu")
    actual = run(on_device, {rest}, "tpu")
    for label, wanted, got in zip({execute.labels(program)}, expected, actual):
        print(label, wanted, got.cpu(), sep="\\n")
"""
