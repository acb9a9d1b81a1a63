"""Makes the device known to PyTorch, or arranges for the reason why not to be given when it is asked for."""

import importlib
import re
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import torch
from torch.utils.backend_registration import generate_methods_for_privateuse1_backend, rename_privateuse1_backend

from _torch_systolic_autoload import SLOT_REMEDY, explain_refusal

DEVICE = "tpu"
_UNCLAIMED = "privateuseone"
_REBUILD = "build it for this one with `pip install --force-reinstall --no-deps --no-build-isolation` and its source"


def register() -> None:
    holder = torch._C._get_privateuse1_backend_name()
    if holder != _UNCLAIMED:
        _explain_taken_slot(f"the backend {holder!r}")
        return
    try:
        native = _load_native_module()
    except ImportError as error:
        rename_privateuse1_backend(DEVICE)
        torch._register_device_module(DEVICE, _Unusable(f"the tpu device cannot be used: {error}"))
        return
    if native.is_backend_slot_taken():
        _explain_taken_slot("another backend")
        return

    from torch_systolic import _events, _patches, _process_group, _serialization, _startup, tpu
    from torch_systolic._compile import routing
    from torch_systolic._explain import history

    rename_privateuse1_backend(DEVICE)
    native.register_backend(_startup.start)
    torch._register_device_module(DEVICE, tpu)
    generate_methods_for_privateuse1_backend(for_storage=True)
    _events.install(history.note)
    _serialization.install()
    routing.install()
    _process_group.install()
    _patches.install()


def _load_native_module() -> ModuleType:
    # PyTorch's C++ ABI changes with every series, and a library built for another can crash as it loads.
    built = {library.parent.name: library.parent for library in Path(__file__).parent.glob("_glue/*/_C.*.so")}
    if not built:
        raise ImportError("this copy of torch-systolic has not been built; run `make build` or `pip install .`")
    running = str(torch.__version__).partition("+")[0]
    folder = built.get(re.sub(r"^(\d+\.\d+)\.\d+$", r"\1", running))
    if folder is None:
        raise ImportError(
            f"torch-systolic was built for PyTorch {', '.join(sorted(built))} but this is {running}; "
            f"install a version that it supports, or {_REBUILD}"
        )
    sys.modules["torch_systolic"].__path__.insert(0, str(folder))
    native = importlib.import_module("torch_systolic._C")
    if not native.is_optimised:
        warnings.warn("this torch-systolic was built without optimisation, and is slow", stacklevel=1)
    return native


class _Unusable(ModuleType):
    """Stands in for `torch.tpu`. It answers what PyTorch asks of every device, and raises the reason for the rest."""

    def __init__(self, reason: str) -> None:
        super().__init__("torch.tpu", reason)
        self._reason = reason

    def is_available(self) -> bool:
        return False

    def device_count(self) -> int:
        return 0

    def manual_seed_all(self, seed: int) -> None:
        """There is no generator to seed."""

    def _is_in_bad_fork(self) -> bool:
        return False

    def _lazy_init(self) -> NoReturn:
        raise RuntimeError(self._reason)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"torch.tpu has no {name!r}, because {self._reason}")


def _explain_taken_slot(holder: str) -> None:
    reason = f"{holder} holds PyTorch's one slot for outside devices. {SLOT_REMEDY}"
    setattr(torch, DEVICE, _Unusable(f"the tpu device cannot be used: {reason}"))
    explain_refusal(reason)
