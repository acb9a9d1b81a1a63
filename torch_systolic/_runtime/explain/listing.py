"""A program as a list of ops, read from the text that our printer writes."""

import os
import re
from typing import NamedTuple

from torch_systolic._runtime.origins import Line

_OPENING = re.compile(r'"\w+\.(\w+)"\(([^)]*)\)')
_ENDING = re.compile(
    r"(?: \{(?P<attributes>.*?)\})? : \([^()]*\) -> \((?P<types>[^()]*)\)"
    r'(?: loc\("[^"]*"(?:\("(?P<file>[^"]*)":(?P<line>\d+):0\))?\))?$'
)
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(complex<\w+>|\w+)>")


class Op(NamedTuple):
    name: str
    operands: tuple[str, ...]
    attributes: str
    types: str
    line: Line | None

    def __str__(self) -> str:
        return f"{self.name} at {self.line}" if self.line else self.name


class Listing(NamedTuple):
    inputs: list[str]
    # An op's regions come before it, and the program's `return` is last.
    ops: list[Op]
    donations: list[str]


def read(stablehlo: str) -> Listing:
    _, signature, *body = stablehlo.splitlines()
    ops = []
    unfinished = []
    for text in map(str.strip, body):
        opening = _OPENING.search(text.partition(" loc(")[0])
        if opening and text.endswith("({"):
            unfinished.append(opening)
            continue
        rest = text[opening.end() :] if opening else text.removeprefix("})")
        if ending := _ENDING.match(rest):
            name, operands = (opening or unfinished.pop()).groups()
            line = Line(_unquoted(ending["file"]), int(ending["line"])) if ending["file"] else None
            types = ", ".join(_types(ending["types"]))
            ops.append(Op(name, tuple(re.findall(r"%\d+", operands)), ending["attributes"] or "", types, line))
    parameters = signature.partition(") -> (")[0]
    return Listing(_types(parameters), ops, re.findall(r"%\d+: [^%]*aliasing_output = \d+", parameters))


def _types(text: str) -> list[str]:
    return [f"{element}[{sizes.rstrip('x').replace('x', ',')}]" for sizes, element in _TENSOR.findall(text)]


def _unquoted(text: str) -> str:
    return os.fsdecode(re.sub(rb"\\(..)", lambda escape: bytes([int(escape[1], 16)]), text.encode()))
