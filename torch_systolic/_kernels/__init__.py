"""Ops that PyTorch would take apart into a Python-sized list of others, and that stay whole on the device."""

import torch

from torch_systolic._kernels import packing, recurrent, scan
from torch_systolic._kernels.composite import Kernel, or_decomposed

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    scan.install()
    kernels: dict[str, Kernel] = {**recurrent.KERNELS, **packing.KERNELS}
    for name, kernel in kernels.items():
        chosen = or_decomposed(name, kernel)
        # The second serves inference mode, which skips the first.
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            _library.impl(name, chosen, key)
