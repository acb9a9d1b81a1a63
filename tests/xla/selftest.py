"""`systolic selftest` without the check of a Pallas kernel, which only a TPU runs. `--untried` leaves out more."""

import os
import sys

from torch_systolic import cli
from torch_systolic.cli._checks import CHECKS
from torch_systolic.cli._switches import SWITCHES

if __name__ == "__main__":
    # The gate stays out of the user's cache.
    os.environ["TORCH_TPU_CACHE"] = "0"
    untried = [name for name, check in CHECKS.items() if check.is_untried]
    names = untried if "--untried" in sys.argv else [*CHECKS, *SWITCHES]
    sys.exit(cli.main(["selftest", *(name for name in names if name != "splash")]))
