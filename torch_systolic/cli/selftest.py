"""Check the device against the CPU, and print a page to paste into a report.

It takes about two minutes, most of it compiling, and downloads nothing. Exits with 1 if any check fails.
"""

import argparse
import time

from torch_systolic.cli import info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="run only these")


def run(arguments: argparse.Namespace) -> int:
    import torch

    from torch_systolic import _C
    from torch_systolic.cli import _checks
    from torch_systolic.cli._errors import CommandError

    if unknown := [name for name in arguments.checks if name not in _checks.CHECKS]:
        raise CommandError(f"there is no check {unknown[0]!r}; they are {', '.join(_checks.CHECKS)}", status=2)
    if info.run(arguments) != 0 and not torch.tpu.is_initialized():  # type: ignore[attr-defined]
        return 1
    print("Checks", flush=True)
    names = arguments.checks or list(_checks.CHECKS)
    failures = 0
    for name in names:
        # The name comes first, so that a hang or a crash shows where it was.
        print(f"  {name:12}", end="", flush=True)
        began = time.perf_counter()
        try:
            verdict = f"ok      {_checks.run(name)}"
        except Exception as error:  # noqa: BLE001  (one failure must not hide the others)
            failures += 1
            verdict = f"FAILED  {type(error).__name__}: {' '.join(str(error).split())[:400]}"
        print(f"{time.perf_counter() - began:5.1f} s  {verdict}", flush=True)
    where = "a TPU" if _C.platform() == "tpu" else f"the platform {_C.platform()}, which is no TPU"
    print(f"{len(names) - failures} of {len(names)} checks passed on {where}")
    return 1 if failures else 0
