"""Programs as a TPU would get them, wherever they run."""

import contextlib
from collections.abc import Iterator

from torch_systolic import _C
from torch_systolic._host.slices import find_target


@contextlib.contextmanager
def lowering_for_tpu() -> Iterator[None]:
    """In the block, programs are printed in the forms that suit a TPU."""
    _C.set_lowers_for_tpu(True)
    try:
        yield
    finally:
        _C.set_lowers_for_tpu(False)


def install(names: str) -> None:
    """TORCH_TPU_COMPILE_FOR: every program must compile for the TPUs named."""
    targets = [find_target(name) for name in names.split(",")]
    _C.set_gate([(target.name, target.load_topology()) for target in targets])
