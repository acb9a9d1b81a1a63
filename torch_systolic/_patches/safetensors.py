"""Has `safe_open` take the device, which its closed list of names refuses: it reads on the host, and tensors are moved.

`load_file`, `load_model`, `torch.load` and the libraries that load adapters and checkpoints all go through it. A hook
for other devices would end this patch: https://github.com/safetensors/safetensors/pull/804
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import torch
import wrapt

from torch_systolic._patches._rebinding import rebind

_PYTORCH = ("pt", "torch", "pytorch")


def apply(safetensors: ModuleType) -> None:
    original = safetensors.safe_open
    parameters = list(inspect.signature(original).parameters)
    if parameters[:3] != ["filename", "framework", "device"]:
        raise TypeError(f"safe_open takes {', '.join(parameters)}")
    # The class is native, and can neither be subclassed nor be given another constructor.
    rebind(original, wrapt.FunctionWrapper(original, _open))


def _open(safe_open: Callable[..., Any], _: None, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    given = dict(zip(("filename", "framework", "device"), arguments, strict=False)) | options
    device = given.get("device")
    if given.get("framework") not in _PYTORCH or str(device).partition(":")[0] != "tpu":
        return safe_open(*arguments, **options)
    if len(arguments) > 2:
        file = safe_open(*arguments[:2], "cpu", *arguments[3:], **options)
    else:
        file = safe_open(*arguments, **options | {"device": "cpu"})
    return _File(file, torch.device(str(device)))


class _OnDevice(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """An object of safetensors that reads on the host, and the device that its tensors are for."""

    def __init__(self, on_host: Any, device: torch.device) -> None:
        super().__init__(on_host)
        # The proxy passes on attributes with any other prefix.
        self._self_device = device


class _File(_OnDevice):
    def __enter__(self) -> Self:
        self.__wrapped__.__enter__()
        return self

    def get_tensor(self, name: str) -> Any:
        return self.__wrapped__.get_tensor(name).to(self._self_device)

    def get_tensors(self) -> dict[str, Any]:
        # One at a time, so that the host never holds the whole file.
        return {name: self.get_tensor(name) for name in self.__wrapped__.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self.__wrapped__.get_slice(name), self._self_device)


class _Slice(_OnDevice):
    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index].to(self._self_device)
