"""Puts a module on a mesh, by the same route that `Module.to` takes to one device."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import transform_subclass

from torch_systolic import _C
from torch_systolic.tpu._devices import current_device
from torch_systolic.tpu.spmd._global_mesh import checked, get_global_mesh
from torch_systolic.tpu.spmd._mesh import Mesh, Spec
from torch_systolic.tpu.spmd._specs import Choice, choose_specs
from torch_systolic.tpu.spmd._subclasses import inner_spec, inner_tensors

Model = TypeVar("Model", bound=nn.Module)


def shard_module(module: Model, mesh: Mesh | None = None, rules: Mapping[str, Spec] | None = None) -> Model:
    """Puts a module on the mesh, a tensor at a time, and returns it. The mesh defaults to the global one.

    It takes the place of `.to("tpu")` and keeps all that that keeps, such as the parameters' identity, ties and hooks.
    The module may be on the CPU, a device, another mesh or `meta`. A tensor from `meta` raises until it is filled.

    A parameter takes the spec of the first rule whose pattern, such as `"*.experts.*"`, matches its name. Otherwise it
    follows a transformers model's own plan over an axis named `tensor`, and is sharded over the mesh's first axis along
    the first free dimension that this divides. Buffers are replicated unless a rule matches.

    A product or a lookup with a matrix that is sharded in that last way, or over a first axis named `fsdp`, splits its
    batch over that axis wherever it divides. The matrix is then gathered for each use, as FSDP does.
    """
    if mesh is None and (mesh := get_global_mesh()) is None:
        raise ValueError("shard_module() was given no mesh; pass one, or call set_global_mesh() first")
    choices = choose_specs(module, checked(mesh), rules or {})
    for tensor, choice in list(choices.items()):
        if choice.is_parameter and tensor.grad is not None:
            choices.setdefault(tensor.grad, Choice(f"{choice.name}.grad", choice.spec))
    device = torch.device("tpu", current_device())
    results: dict[Tensor, Tensor] = {}

    def place(tensor: Tensor) -> Tensor:
        if tensor not in choices:
            return tensor.to(device)
        if tensor not in results:
            results[tensor] = _placed(tensor, choices[tensor], mesh, device)
        return results[tensor]

    module._apply(place)
    return module


def _placed(tensor: Tensor, choice: Choice, mesh: Mesh, device: torch.device) -> Tensor:
    """The tensor itself, if it can be sharded where it is."""
    if inner_tensors(tensor):

        def place_part(_name: str, part: Any) -> Any:
            if not isinstance(part, Tensor):
                return part
            spec = inner_spec(part.shape, tensor.shape, choice.spec, mesh)
            return _placed(part, replace(choice, spec=spec), mesh, device)

        wrapper: Tensor = transform_subclass(tensor, place_part)
        return wrapper
    if tensor.layout != torch.strided or torch._C._dispatch_keys(tensor).has(torch.DispatchKey.Python):
        return tensor.to(device)
    if tensor.device.type == "tpu" and tensor.numel() and _C.mesh_number(tensor) not in (0, mesh._number):
        _C.unmark_storage(tensor)
    if tensor.device == device and _mark(tensor, choice, mesh):
        return tensor
    result = torch.empty_like(tensor, device=device)
    _mark(result, choice, mesh)
    if not tensor.is_meta:
        return result.copy_(tensor)
    if result.numel():
        _C.leave_unfilled(result, choice.name)
    # Module._apply would make a new parameter for each place that holds this one.
    _C.replace_meta_data(tensor, result)
    return tensor


def _mark(tensor: Tensor, choice: Choice, mesh: Mesh) -> bool:
    """False for a tensor that is only a part of its storage."""
    if tensor.numel() == 0:
        return True
    if not _C.mark_storage(tensor, mesh._number, mesh._splits(choice.spec, tensor.shape)):
        return False
    if choice.is_parameter:
        _C.mark_as_weight(tensor, choice.splits_batch, mesh._owners.count(0))
    return True


class _SplitBatch:
    """The forward hook that a sharded module had in the first release. A pickle of such a module names it."""

    def __call__(self, *_: object) -> None:
        return None
