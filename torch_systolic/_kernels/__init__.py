"""The kernels that are written in Python, over ops of our own. Most keep whole what PyTorch would take apart."""

import importlib
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_systolic._kernels import cross_entropy, flash, packing, ragged, recurrent, sparse, varlen
from torch_systolic._kernels.composite import Kernel, or_decomposed
from torch_systolic._runtime import startup

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    for name, kernel in {**recurrent.KERNELS, **packing.KERNELS}.items():
        replace_composite(name, or_decomposed(name, kernel))
    for name, kernel in varlen.KERNELS.items():
        if hasattr(torch.ops.aten, name):
            _library.impl(name, kernel, "PrivateUse1")
    for name, kernel in sparse.KERNELS.items():
        _library.impl(name, kernel, "SparsePrivateUse1")
    _library.impl("_embedding_bag_backward", sparse.bag_backward, "AutogradPrivateUse1", with_keyset=True)
    cross_entropy.install()
    ragged.install()
    startup.on_a_tpu.append(offer_splash_as_flash)
    wrapt.register_post_import_hook(_install_higher_order_ops, "torch._higher_order_ops")


def offer_splash_as_flash() -> None:
    replace_composite("scaled_dot_product_attention", flash.attention)


def replace_composite(name: str, kernel: Kernel) -> None:
    # The second serves inference mode, which skips the first.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        _library.impl(name, kernel, key)


def _install_higher_order_ops(_: ModuleType) -> None:
    operators, key = torch.ops.higher_order, torch.DispatchKey.PrivateUse1
    operators.scan.py_impl(key)(_imported_on_use("scan", "eager"))
    operators.flex_attention.py_impl(key)(_imported_on_use("flex", "eager_forward"))
    operators.flex_attention_backward.py_impl(key)(_imported_on_use("flex", "eager_backward"))


def _imported_on_use(module: str, name: str) -> Kernel:
    def kernel(*arguments: Any) -> Any:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)(*arguments)

    return kernel
