"""A dry run: large tensors are left out, on the device and on the host, and real files are kept from their zeros."""

import contextlib
from collections.abc import Iterator

from torch_systolic import _C, _patches
from torch_systolic._patches.dry_run import cpu_weights, files


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    _patches.install_for_dry_runs()
    with files.protected(), cpu_weights.left_out():
        _C.set_dry_run(True)
        try:
            yield
        finally:
            _C.set_dry_run(False)
