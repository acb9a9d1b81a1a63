"""Runs a program once."""

import torch

from tests.fuzz.conversions import DefinedConversions
from tests.fuzz.meshes import shard
from tests.fuzz.rounding import FusedAttention


def run(function, arguments, leaves, marks, device):
    """Gives the results, then the arguments, which may have been written to, then the gradients of the leaves."""
    arguments = [x.to(device, copy=True).requires_grad_(i in leaves) for i, x in enumerate(arguments)]
    for position, (mesh, spec) in marks.items():
        shard(arguments[position], mesh, spec)
    results = function(*arguments)
    roots = [y for y in results if y.requires_grad]
    if roots:
        weights = [(torch.arange(y.numel()) % 5 * 0.75 - 1).view(y.shape).to(device, y.dtype) for y in roots]
        torch.autograd.backward(roots, weights)
    gradients = [torch.zeros_like(arguments[i]) if arguments[i].grad is None else arguments[i].grad for i in leaves]
    return [y.detach() for y in results + arguments + gradients]


def labels(program):
    """What `run` gives, in words."""
    gradients = [f"{name}.grad" for name in program.inputs if name in program.leaves]
    return [*program.results(), *program.inputs, *gradients]


def run_iteration(program, function, iteration, device):
    return run(function, program.arguments(iteration), program.leaf_positions(), program.marks(), device)


def runs_on_cpu(program):
    """Whether it raises nothing and has a defined result."""
    try:
        function = program.function()
        for iteration in range(program.iterations):
            run_iteration(program, function, iteration, "cpu")
            if program.leaves:
                # A fused kernel saves its output, so as on CUDA a write to that is an error.
                with FusedAttention():
                    run_iteration(program, function, iteration, "cpu")
            with DefinedConversions():
                function(*(x.clone() for x in program.arguments(iteration)))
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError, NameError):
        return False
    return True
