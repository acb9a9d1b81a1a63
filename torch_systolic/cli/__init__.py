"""The `systolic` command.

A subcommand is a module of this package, named in `_SUBCOMMANDS`. Its docstring is its help, and it has
`add_arguments(parser)` and `run(arguments)`, which returns the exit status.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

import torch_systolic
from torch_systolic import _registration
from torch_systolic.cli._errors import CommandError

_SUBCOMMANDS = ("info", "plan", "selftest", "cache")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="systolic", description="Tools of torch-systolic, a TPU backend for PyTorch.")
    parser.add_argument("--version", action="version", version=f"torch-systolic {torch_systolic.__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name in _SUBCOMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # Every subcommand needs the native libraries, which are then not loaded.
    if _registration.refusal:
        print(f"torch-systolic {torch_systolic.__version__}: {_registration.refusal}", file=sys.stderr)
        return 1
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except CommandError as error:
        print(f"systolic {arguments.subcommand}: {error}", file=sys.stderr)
        return error.status
