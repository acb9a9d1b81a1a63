"""What users write programs against. A released line of public_surface.txt goes only with a step in CHANGELOG.md.

`python -m tests.test_public_surface` prints the current list.
"""

import argparse
import dataclasses
import enum
import inspect
import re
from pathlib import Path

import torch

import torch_systolic
from torch_systolic import cli, plan
from torch_systolic.plan import _findings


def own_names(module):
    own = (name for name, thing in vars(module).items() if getattr(thing, "__module__", None) == module.__name__)
    return [name for name in own if not name.startswith("_")]


def members(name, thing):
    if inspect.ismodule(thing):
        for member in getattr(thing, "__all__", None) or own_names(thing):
            yield from members(f"{name}.{member}", getattr(thing, member))
    elif inspect.isfunction(thing) or isinstance(thing, torch.tpu.EagerMode):
        yield f"{name}({', '.join(inspect.signature(thing).parameters)})"
    else:
        yield name
    if inspect.isclass(thing):
        ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("torch_systolic")]
        named = {member for kind in ours for member in (*vars(kind), *inspect.get_annotations(kind))}
        own = thing.__members__ if issubclass(thing, enum.Enum) else named
        yield from (f"{name}.{member}" for member in own if not member.startswith("_"))


def flags(command, parser):
    yield command
    for action in parser._actions:
        yield from (f"{command} {flag}" for flag in action.option_strings if flag not in ("-h", "--help"))
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from flags(f"{command} {name}", subparser)


def variables():
    sources = Path(torch_systolic.__file__).parent.rglob("*.py")
    return {name for path in sources for name in re.findall(r'"(TORCH_TPU_[A-Z0-9_]+)"', path.read_text())}


def report_fields():
    for name, kind in {**vars(_findings), "Report": plan.Report}.items():
        if dataclasses.is_dataclass(kind) and kind is not _findings.Findings:
            yield from (f"plan JSON {name}.{field.name}" for field in dataclasses.fields(kind))


def surface():
    return {
        *members("torch.tpu", torch.tpu),
        *members("torch.tpu.distributed", torch.tpu.distributed),
        *members("torch.tpu.ops", torch.tpu.ops),
        *members("torch.tpu.pallas", torch.tpu.pallas),
        *members("torch.tpu.spmd", torch.tpu.spmd),
        *members("torch_systolic.plan", plan),
        *flags("systolic", cli._parser()),
        *variables(),
        *report_fields(),
    }


def test_the_public_surface_is_as_listed():
    assert surface() == set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())


def test_every_variable_is_documented():
    page = (Path(__file__).parents[1] / "docs/environment.md").read_text()
    assert variables() == set(re.findall(r"^\| `(TORCH_TPU_\w+)`", page, re.MULTILINE))


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
