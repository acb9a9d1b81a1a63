"""Says how a tensor is to be sharded, and asks how it is."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from torch_systolic import _C
from torch_systolic.tpu._devices import synchronize
from torch_systolic.tpu.spmd._mesh import Mesh, Spec, Splits, by_number

_gradient_hooks: dict[Tensor, RemovableHandle] = WeakIdKeyDictionary()  # type: ignore[assignment]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.how = inputs[1:]


torch.library.register_fake("systolic::constraint", lambda x, *_: x.new_empty(x.shape))
torch.library.register_autograd(
    "systolic::constraint",
    lambda ctx, grad: (torch.ops.systolic.constraint(grad, *ctx.how), None, None),
    setup_context=_save,
)


def constrained(tensor: Tensor, mesh: int, splits: Splits) -> Tensor:
    result: Tensor = torch.ops.systolic.constraint(tensor, mesh, [number for pair in splits for number in pair])
    return result


def mark_sharding(tensor: Tensor, mesh: Mesh, partition_spec: Spec) -> Tensor:
    """Shards a tensor, and whatever is later written to it. Its gradient follows.

    The spec has an entry for each dimension: None, an axis of the mesh, or a tuple of axes. It returns the tensor.
    Under `torch.compile`, and for a view of a part of another tensor, it returns a sharded copy, so use the result.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"the mesh is a {type(mesh).__name__}; pass a torch.tpu.spmd.Mesh")
    if tensor.device.type != "tpu":
        raise ValueError(f'the tensor is on {tensor.device}; move it with .to("tpu") first, or use shard_module')
    splits = mesh._splits(partition_spec, tensor.shape)
    if tensor.numel() == 0:
        return tensor
    if torch.compiler.is_compiling() or not _C.mark_storage(tensor, mesh._number, splits):
        return constrained(tensor, mesh._number, splits)
    if tensor.requires_grad:
        if (earlier := _gradient_hooks.pop(tensor, None)) is not None:
            earlier.remove()
        hook = unserializable_hook(functools.partial(constrained, mesh=mesh._number, splits=splits))
        _gradient_hooks[tensor] = tensor.register_hook(hook)
    return tensor


def sharding_of(tensor: Tensor) -> tuple[Mesh, Spec] | None:
    """The mesh and the spec that a tensor has, or None if it is on one device. It runs pending work."""
    if tensor.device.type != "tpu" or tensor.numel() == 0:
        return None
    synchronize(tensor.device)
    if (found := _C.computed_sharding(tensor)) is None:
        return None
    mesh = by_number[found[0]]
    return mesh, mesh._spec(found[1], tensor.dim())
