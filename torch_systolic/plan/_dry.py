"""A dry run leaves out large tensors, on the device and on the host. `_sandbox` keeps their zeros from files."""

import contextlib
import os
from collections.abc import Iterator

from torch_systolic import _C
from torch_systolic._host import environment
from torch_systolic._patches.dry_run import cpu_weights
from torch_systolic._runtime import cache

_OUR_SUFFIXES = (".executable", ".part", ".order", "total-size", ".mlir")


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    with cpu_weights.left_out():
        _C.set_dry_run(True)
        try:
            yield
        finally:
            _C.set_dry_run(False)


def folders_of_programs() -> list[str]:
    """The compilation cache and TORCH_TPU_DUMP, which a dry run fills as usual: a program holds no computed value.

    A folder that also serves for other files is left out, and so is protected like any other.
    """
    settings, found = cache.Settings.from_environment(), []
    for folder, mode in (settings.enabled and settings.folder, 0o700), (environment.text("TORCH_TPU_DUMP"), 0o777):
        with contextlib.suppress(OSError):
            if folder:
                os.makedirs(folder, mode, exist_ok=True)
                if all(name.endswith(_OUR_SUFFIXES) for name in os.listdir(folder)):
                    found.append(os.path.realpath(folder))
    return [folder for folder in found if folder != os.getcwd()]
