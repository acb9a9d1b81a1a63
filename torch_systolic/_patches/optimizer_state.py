"""Has `Optimizer.load_state_dict` shard state like its parameter. PyTorch moves it to the parameter's one `device`."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torch_systolic import _C


def apply(library: ModuleType) -> None:
    original = library.Optimizer._process_value_according_to_param_policy
    if (names := list(inspect.signature(original).parameters)) != ["param", "value", "param_id", "param_groups", "key"]:
        raise TypeError(f"{original.__name__} takes {', '.join(names)}")

    @functools.wraps(original)
    def place(param: Tensor, value: Tensor, param_id: int, param_groups: Any, key: Any = None) -> Any:
        is_wrapper = torch._C._dispatch_keys(param).has(torch.DispatchKey.Python)
        marked = _C.marked_sharding(param) if param.device.type == "tpu" and not is_wrapper else None
        is_array = type(value) is Tensor and value.layout == torch.strided and value.numel() > 1
        if marked is None or not is_array or key == "step":
            return original(param, value, param_id, param_groups, key)
        mesh, splits = marked
        dtype = param.dtype if param.is_floating_point() else value.dtype
        state = torch.empty_like(value, dtype=dtype, device=param.device)
        _C.mark_storage(state, mesh, _splits_for(value.shape, param.shape, splits))
        return state.copy_(value)

    library.Optimizer._process_value_according_to_param_policy = staticmethod(place)


def _splits_for(state: torch.Size, param: torch.Size, splits: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """State of another shape, such as Adafactor's rows, is split along the dimensions that it shares."""
    if len(state) == 1 and len(param) > 1:
        return [(0, axis) for _, axis in splits]
    return [(dim, axis) for dim, axis in splits if len(state) == len(param) and state[dim] == param[dim]]
