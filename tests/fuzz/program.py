"""A program is Python text, so that what is printed for a failure is what ran."""

import dataclasses
import functools
import re

import torch
import torch.nn.functional as F

from tests.fuzz import data, meshes

_GLOBALS = {"torch": torch, "F": F, **{name: getattr(data, name) for name in ("inf", "nan", "sample")}}
_GLOBALS |= {"indices": data.indices, "distinct_indices": data.distinct_indices}
_GLOBALS |= {name: getattr(meshes, name) for name in ("shard", "tame", "definite", "draw")}


def namespace(mesh=None):
    """The names that a program's text may use, besides its own variables."""
    return _GLOBALS | {"MESH": mesh}


def variables_in(text):
    return re.findall(r"\b[av]\d+\b", text)


def assigned_by(line):
    """The variable that a line makes, or None if the line only writes or reads."""
    match = re.match(r"(v\d+) = ", line)
    return match and match[1]


@functools.lru_cache(4096)
def value_of(expression):
    """An input. It is shared, so copy it before writing."""
    return eval(expression, namespace())


@dataclasses.dataclass(frozen=True)
class Program:
    # For each input, an expression for each iteration.
    inputs: dict[str, tuple[str, ...]]
    lines: tuple[str, ...]
    outputs: tuple[str, ...]
    # Pairs of an output and an exact function of it, written in `y`. They are computed last and returned too.
    rereads: tuple[tuple[str, str], ...] = ()
    # The inputs whose gradients are wanted.
    leaves: tuple[str, ...] = ()
    is_compiled: bool = False
    changes_sizes: bool = False
    # One of meshes.MESHES, and the specs of those inputs that are marked.
    mesh: tuple | None = None
    specs: dict[str, tuple] = dataclasses.field(default_factory=dict)

    @property
    def iterations(self):
        return len(next(iter(self.inputs.values())))

    def results(self):
        """The expressions that the program returns."""
        # torch.compile gives an unused result a gradient of zeros, and those would turn an infinity into NaN.
        suffix = ".detach()" if self.leaves else ""
        return [*self.outputs, *(re.sub(r"\by\b", name + suffix, reader) for name, reader in self.rereads)]

    def source(self):
        lines = [*self.lines, f"return [{', '.join(self.results())}]"]
        return f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {line}\n" for line in lines)

    def function(self):
        names = namespace(self.mesh)
        exec(self.source(), names)
        return names["program"]

    def arguments(self, iteration):
        return [value_of(expressions[iteration]) for expressions in self.inputs.values()]

    def marks(self):
        """For the position of each marked input, its mesh and spec."""
        return {i: (self.mesh, self.specs[name]) for i, name in enumerate(self.inputs) if name in self.specs}

    def leaf_positions(self):
        return [position for position, name in enumerate(self.inputs) if name in self.leaves]
