"""Programs as a TPU would get them, wherever they run."""

import contextlib

from torch_systolic import _C
from torch_systolic._host.slices import find_target
from torch_systolic._runtime.setting import Setting

_lowers_for_tpu = Setting(False, lambda stack: _C.set_lowers_for_tpu(stack[-1]))


def lowering_for_tpu() -> contextlib.AbstractContextManager[None]:
    """In the block, programs are printed in the forms that suit a TPU."""
    return _lowers_for_tpu.block(True)


def install(names: str) -> None:
    """TORCH_TPU_COMPILE_FOR: every program must compile for the TPUs named."""
    targets = [find_target(name) for name in names.split(",")]
    _C.check_compiles_for([(target.name, target.load_topology()) for target in targets])
