"""The process in which a script runs dry."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from torch_systolic._runtime import cache
from torch_systolic._sandbox import process
from torch_systolic.plan._dry import folders_of_programs

Result = TypeVar("Result")


def call(
    function: Callable[[process.Confinement], Result], script: Path, arguments: Sequence[str], *, passes_ctrl_c: bool
) -> Result:
    """Each call finds the user's files as they are on the disk."""

    def call_alone(confinement: process.Confinement) -> Result:
        # The shared tier would be refused its uploads, and warn.
        if cache.Settings.from_environment().is_folder_shared:
            os.environ["TORCH_TPU_CACHE"] = "0"
        os.environ.pop("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", None)
        return function(confinement)

    words = [*(argument.rpartition("=")[2] for argument in arguments), *os.environ.values()]
    likely = [str(script.parent), *(word for word in words if os.path.exists(os.path.dirname(word) or word))]
    return process.call(call_alone, real=folders_of_programs(), likely=likely, passes_ctrl_c=passes_ctrl_c)
