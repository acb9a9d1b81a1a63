"""Says how a tensor is to be sharded, and asks how it is."""

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from torch_systolic import _C
from torch_systolic.tpu._devices import synchronize
from torch_systolic.tpu.spmd._constraint import constrained
from torch_systolic.tpu.spmd._global_mesh import checked
from torch_systolic.tpu.spmd._mesh import Mesh, Spec, by_number
from torch_systolic.tpu.spmd._subclasses import inner_spec, inner_tensors


def mark_sharding(tensor: Tensor, mesh: Mesh, partition_spec: Spec) -> Tensor:
    """Shards a tensor, and whatever is later written to it. Its gradient follows.

    The spec has an entry for each dimension: None, an axis of the mesh, or a tuple of axes. It returns the tensor.
    Under `torch.compile` or `torch.func`, and for a view of a part of another tensor, it returns a sharded copy, so use
    the result.
    """
    checked(mesh)
    if tensor.device.type != "tpu":
        raise ValueError(f'the tensor is on {tensor.device}; move it with .to("tpu") first, or use shard_module')
    if tensor.layout != torch.strided:
        raise ValueError(f"the tensor has the layout {tensor.layout}, and only a dense one can be sharded")
    splits = mesh._splits(partition_spec, tensor.shape)
    if tensor.numel() == 0:
        return tensor
    if torch.compiler.is_compiling() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return constrained(tensor, mesh._number, splits)
    if parts := inner_tensors(tensor):
        for part in parts:
            mark_sharding(part, mesh, inner_spec(part.shape, tensor.shape, partition_spec, mesh))
        return tensor
    return tensor if _C.mark_storage(tensor, mesh._number, splits) else constrained(tensor, mesh._number, splits)


@_disable_dynamo
def clear_sharding(tensor: Tensor) -> Tensor:
    """Takes a tensor off its mesh, in place, and returns it. Its views and its `.grad` go with it.

    The tensor keeps its values and its device, and can then be marked for any mesh. If it is pending, it is computed.
    """
    stored = torch.func.debug_unwrap(tensor)
    if parts := inner_tensors(stored):
        for part in parts:
            clear_sharding(part)
    elif _has_array(stored):
        _C.unmark_storage(stored)
    if tensor.is_leaf and tensor.grad is not None:
        clear_sharding(tensor.grad)
    return tensor


def sharding_of(tensor: Tensor) -> tuple[Mesh, Spec] | None:
    """The mesh and the spec that a tensor has, or None if it is on one device. It runs pending work.

    For a quantised tensor they are those of its largest part.
    """
    if parts := inner_tensors(tensor):
        return sharding_of(max(parts, key=Tensor.numel))
    if not _has_array(tensor):
        return None
    synchronize(tensor.device)
    if (found := _C.computed_sharding(tensor)) is None:
        return None
    mesh = by_number[found[0]]
    return mesh, mesh._spec(found[1], tensor.dim())


def _has_array(tensor: Tensor) -> bool:
    return tensor.device.type == "tpu" and tensor.layout == torch.strided and tensor.numel() > 0
