"""A program while it is being written. Each line runs on the CPU at once, so only lines that work are kept."""

import torch

from tests.fuzz.program import assigned_by, namespace, value_of, variables_in

MOST_ELEMENTS = 40_000
MOST_AXES = 4


class UnfitError(Exception):
    """A template does not suit the operands that it got."""


class Draft:
    def __init__(self, iterations, mesh=None):
        self.mesh = mesh
        # The variables of each iteration.
        self.scopes = [namespace() for _ in range(iterations)]
        self.inputs = {}
        self.leaves = []
        self.lines = []
        # What later lines may use, oldest first. Indices are left out, so that no write takes them out of range.
        self.operands = []
        self._count = 0

    def values(self, name):
        return [scope[name] for scope in self.scopes]

    def shapes(self, name):
        return [tuple(value.shape) for value in self.values(name)]

    def new_name(self, letter):
        self._count += 1
        return f"{letter}{self._count}"

    def add_input(self, expressions, is_leaf=False):
        name = self.new_name("a")
        self.inputs[name] = tuple(expressions)
        self.leaves += [name] * is_leaf
        for scope, expression in zip(self.scopes, expressions, strict=True):
            scope[name] = value_of(expression).clone().requires_grad_(is_leaf)
        return name

    def add_line(self, line):
        name = assigned_by(line)
        for scope in self.scopes:
            try:
                exec(line, scope)
            except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
                raise UnfitError from error
            if name and (scope[name].numel() > MOST_ELEMENTS or scope[name].dim() > MOST_AXES):
                raise UnfitError
        self.lines.append(line)
        # An empty tensor is a fine result but a dull operand.
        if name and all(value.numel() for value in self.values(name)):
            self.operands.append(name)

    def used_inputs(self):
        used = set(variables_in(" ".join(self.lines)))
        return {name: expressions for name, expressions in self.inputs.items() if name in used}

    def changes_sizes(self):
        return any(len(set(self.shapes(name))) > 1 for name in variables_in(" ".join(self.lines)))

    def share_memory(self, first, second):
        pairs = zip(self.values(first), self.values(second), strict=True)
        return any(a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a, b in pairs)

    def overlaps_itself(self, name):
        return any(map(_overlaps_itself, self.values(name)))


def _overlaps_itself(x):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return not x.is_contiguous() and torch.arange(extent).as_strided(x.shape, x.stride()).unique().numel() < x.numel()
