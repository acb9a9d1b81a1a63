"""Makes a failing program smaller, for as long as it fails in the same way."""

import re
from dataclasses import replace

import torch

from tests.fuzz.check import check
from tests.fuzz.execute import runs_on_cpu
from tests.fuzz.program import assigned_by, value_of, variables_in
from tests.fuzz.script import literal

# Each try compiles.
MOST_TRIES = 80
MOST_CAPTURED_ELEMENTS = 2000


def _without(items, position):
    return (*items[:position], *items[position + 1 :])


def _tidied(program):
    """Drops the inputs and lines that nothing uses. A write uses all that it names."""
    used = set(variables_in(" ".join(program.results())))
    lines = []
    for line in reversed(program.lines):
        if assigned_by(line) in (None, *used):
            used.update(variables_in(line))
            lines.insert(0, line)
    inputs = {name: expressions for name, expressions in program.inputs.items() if name in used}
    return replace(program, inputs=inputs, lines=tuple(lines), leaves=tuple(x for x in program.leaves if x in used))


def _returning(program, outputs):
    return replace(program, outputs=outputs, rereads=tuple(pair for pair in program.rereads if pair[0] in outputs))


def _plainer(program):
    if program.is_compiled:
        yield replace(program, is_compiled=False)
    if program.iterations > 1:
        for i in range(program.iterations):
            inputs = {name: each[i : i + 1] for name, each in program.inputs.items()}
            yield replace(program, inputs=inputs, changes_sizes=False)
    if program.leaves:
        yield replace(program, leaves=())
    if program.rereads:
        yield replace(program, rereads=())
    for name in filter(program.specs.__contains__, program.inputs):
        yield replace(program, specs={other: spec for other, spec in program.specs.items() if other != name})


def _shorter(program):
    for count, line in enumerate(program.lines[:-1], 1):
        yield _returning(replace(program, lines=program.lines[:count]), (variables_in(line)[0],))
    if len(program.outputs) > 1:
        for position in range(len(program.outputs)):
            yield _returning(program, _without(program.outputs, position))
    for position, line in enumerate(program.lines):
        if not assigned_by(line):
            yield replace(program, lines=_without(program.lines, position))


def _with_lines_as_inputs(program):
    """Replaces a line by the value that the CPU gives it."""
    for position, line in reversed(list(enumerate(program.lines))):
        if not (name := assigned_by(line)):
            continue
        function = replace(program, lines=program.lines[: position + 1], outputs=(name,), rereads=()).function()
        values = [function(*(x.clone() for x in program.arguments(i)))[0] for i in range(program.iterations)]
        if all(value.numel() <= MOST_CAPTURED_ELEMENTS for value in values):
            yield replace(
                program,
                inputs=program.inputs | {name: tuple(map(literal, values))},
                lines=_without(program.lines, position),
                leaves=program.leaves + (name,) * (bool(program.leaves) and values[0].is_floating_point()),
            )


def _cropped(expression, size, part):
    shape = value_of(expression).shape
    if size not in shape:
        return expression
    # Indices would go out of range.
    if re.match(r"(distinct_)?indices", expression):
        return None
    return f"{expression}[{', '.join(part if length == size else ':' for length in shape)}].contiguous()"


def _smaller(program):
    """Halves every axis of one size."""
    if program.iterations > 1:
        return
    for size in sorted({size for x in program.arguments(0) for size in x.shape if size > 1}, reverse=True):
        for part in (f":{size // 2}", f"{size // 2}:"):
            inputs = {name: (_cropped(expression, size, part),) for name, (expression,) in program.inputs.items()}
            if (None,) not in inputs.values():
                yield replace(program, inputs=inputs)


def _check_alone(program):
    # Tries that differ only in size would otherwise be padded, which the printed program would not be.
    with torch.tpu.size_buckets(program.changes_sizes):
        return check([program])[0]


def shrink(program, fault):
    """The smallest program found, and its fault."""
    tries = 0
    for simplify in (_plainer, _shorter, _with_lines_as_inputs, _shorter, _smaller):
        candidates = simplify(program)
        while tries < MOST_TRIES and (candidate := next(candidates, None)):
            candidate = _tidied(candidate)
            if not candidate.inputs or not runs_on_cpu(candidate):
                continue
            tries += 1
            if (found := _check_alone(candidate)) and found.kind == fault.kind:
                program, fault, candidates = candidate, found, simplify(candidate)
    return program, fault
