"""Chooses between a kernel of ours and PyTorch's own decomposition of the op."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_leaves

from torch_systolic._kernels import derivatives

# It may give NotImplemented.
Kernel: TypeAlias = Callable[..., Any]


def or_decomposed(name: str, kernel: Kernel) -> Kernel:
    """Tracers, tensor subclasses and function transforms get the decomposition, whose ops they know."""

    def chosen(*arguments: Any) -> Any:
        result = kernel(*arguments) if _is_plain(arguments) else NotImplemented
        if result is not NotImplemented:
            return result
        packet, _, overload = name.partition(".")
        return getattr(getattr(torch.ops.aten, packet), overload or "default").decompose(*arguments)

    return chosen


def _is_plain(arguments: tuple[Any, ...]) -> bool:
    if derivatives.is_transformed() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return False
    tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
    return not any(torch._C._dispatch_keys(tensor).has(torch.DispatchKey.Python) for tensor in tensors)
