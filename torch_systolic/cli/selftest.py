"""Check the device against the CPU, and print a page to paste into a report.

Then it checks and times a step with each default that no TPU compiler has seen, on and off.
It takes a few minutes, most of it compiling, and downloads nothing. Exits with 1 if any check fails.
Under torchrun (`torchrun ... -m torch_systolic selftest`) it checks the collectives instead.
"""

import argparse
import time
from collections.abc import Callable, Collection

import torch

from torch_systolic import tpu
from torch_systolic._host import environment, formatting
from torch_systolic.cli import _checks, _switches, info
from torch_systolic.cli._errors import CommandError

_LONGEST_TIMEOUT = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="run only these checks or switches")
    parser.add_argument(
        "--timeout",
        type=float,
        default=30,
        metavar="SECONDS",
        help="how long a rank waits for the others (default: 30)",
    )


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout <= _LONGEST_TIMEOUT:
        raise CommandError(f"--timeout is {arguments.timeout:g}; give seconds, up to {_LONGEST_TIMEOUT}", status=2)
    if environment.text("RANK") and environment.text("WORLD_SIZE") not in (None, "1"):
        from torch_systolic.cli import _collective_checks, _slice_selftest

        names = _chosen(arguments.checks, _collective_checks.CHECKS)
        return 1 if _slice_selftest.run(names, arguments.timeout, lambda: info.run(arguments)) else 0
    return _check_device(_chosen(arguments.checks, [*_checks.CHECKS, *_switches.SWITCHES]), arguments)


def _chosen(names: list[str], known: Collection[str]) -> list[str]:
    if unknown := [name for name in names if name not in known]:
        raise CommandError(f"there is no check {unknown[0]!r}; they are {', '.join(known)}", status=2)
    return list(dict.fromkeys(names or known))


def _check_device(names: list[str], arguments: argparse.Namespace) -> int:
    if info.run(arguments) != 0 and not torch.tpu.is_initialized():  # type: ignore[attr-defined]
        return 1
    failures = _run_section("Checks", [name for name in names if name in _checks.CHECKS], _checks.run, 12)
    failures += _run_section("Switches", [name for name in names if name in _switches.SWITCHES], _switches.run, 19)
    # A test's plugin may call its platform tpu.
    kind = tpu.get_device_name()
    where = "a TPU" if kind.startswith("TPU") else f"the platform {kind}, which is no TPU"
    print(f"{len(names) - failures} of {len(names)} checks passed on {where}")
    return 1 if failures else 0


def _run_section(title: str, names: list[str], run_one: Callable[[str], str], width: int) -> int:
    """Gives the number of failures."""
    if names:
        print(title, flush=True)
    failures = 0
    for name in names:
        # The name comes first, so that a hang or a crash shows where it was.
        print(f"  {name:{width}}", end="", flush=True)
        began = time.perf_counter()
        try:
            verdict = f"ok      {run_one(name)}"
        except Exception as error:  # noqa: BLE001  (one failure must not hide the others)
            failures += 1
            verdict = f"FAILED  {formatting.one_line(error)}"
        print(f"{time.perf_counter() - began:5.1f} s  {verdict}", flush=True)
    return failures
