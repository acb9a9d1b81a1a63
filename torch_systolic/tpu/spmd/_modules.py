"""Chooses a spec for each parameter of a module, and puts it on the mesh."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from torch_systolic.tpu.spmd._marking import constrained, mark_sharding
from torch_systolic.tpu.spmd._mesh import Axis, Mesh, Spec

Model = TypeVar("Model", bound=nn.Module)

_TENSOR_AXIS = "tensor"


def shard_module(module: Model, mesh: Mesh, rules: Mapping[str, Spec] | None = None) -> Model:
    """Puts a module on the mesh, a parameter at a time, and returns it. Do that before making its optimizer.

    It may be on the CPU, the device or `meta`. From `meta` it arrives empty, to be initialised or loaded.

    A parameter takes the spec of the first rule whose pattern, such as `"*.experts.*"`, matches its name. Otherwise it
    follows a transformers model's own plan over an axis named `tensor`, and is sharded over the mesh's first axis along
    the first free dimension that this divides. Buffers are replicated unless a rule matches.

    A linear layer or an embedding that is sharded in that last way, or over an axis named `fsdp`, splits its batch over
    that axis wherever it divides. Its weight is then gathered for each use, as FSDP does.
    """
    tensors = {**dict(module.named_parameters(remove_duplicate=False)), **dict(module.named_buffers())}
    rules = rules or {}
    if unused := [pattern for pattern in rules if not fnmatch.filter(tensors, pattern)]:
        raise ValueError(
            f"the rule {unused[0]!r} matches no parameter; their names are like {next(iter(tensors), '')!r}"
        )
    plan = _tensor_parallel_plan(module) if _TENSOR_AXIS in mesh.shape() else {}
    specs: dict[Tensor, Spec] = {}
    has_rule = set()
    for name, tensor in tensors.items():
        if (
            ruled := next((spec for pattern, spec in rules.items() if fnmatch.fnmatch(name, pattern)), None)
        ) is not None:
            specs[tensor] = ruled
            has_rule.add(tensor)
        elif isinstance(tensor, nn.Parameter):
            # A weight that two modules share keeps the spec of the one that has a plan.
            style = _style_of(name, plan)
            if style or tensor not in specs:
                specs[tensor] = _default_spec(tensor, style, mesh)
        else:
            specs.setdefault(tensor, (None,) * tensor.dim())
    for tensor, spec in specs.items():
        mesh._splits(spec, tensor.shape)
    first = next(iter(mesh.shape()))
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Embedding) and (spec := specs.get(layer.weight, ())):
            is_gathered = first != _TENSOR_AXIS and first in spec and (first == "fsdp" or layer.weight not in has_rule)
            outputs = spec[0 if isinstance(layer, nn.Linear) else 1]
            _SplitBatch.replace_on(
                layer, _SplitBatch(mesh, first, None if outputs == first else outputs) if is_gathered else None
            )
    for tensor, spec in specs.items():
        _move(tensor, mesh, spec)
    return module


@dataclass
class _SplitBatch:
    """A forward hook. Left to itself, XLA keeps such a weight in parts and gives every device the whole batch."""

    mesh: Mesh
    axis: Axis
    features: Axis | Sequence[Axis] | None

    def __call__(self, _layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        if output.device.type != "tpu" or output.dim() < 2 or output.size(0) % self.mesh.shape()[self.axis]:
            return output
        spec = self.axis, *[None] * (output.dim() - 2), self.features
        return constrained(output, self.mesh._number, self.mesh._splits(spec, output.shape))

    @staticmethod
    def replace_on(layer: nn.Module, hook: "_SplitBatch | None") -> None:
        for key in [key for key, one in layer._forward_hooks.items() if isinstance(one, _SplitBatch)]:
            del layer._forward_hooks[key]
        if hook:
            layer.register_forward_hook(hook, prepend=True)


def _tensor_parallel_plan(module: nn.Module) -> dict[str, str]:
    plan = {}
    for prefix, part in module.named_modules():
        for pattern, style in (getattr(part, "_tp_plan", None) or {}).items():
            plan[f"{prefix}.{pattern}".lstrip(".")] = style
    return plan


def _style_of(name: str, plan: Mapping[str, str]) -> str:
    owner = name.rpartition(".")[0].removesuffix(".base_layer")
    styles = (style for target in (name, owner) for pattern, style in plan.items() if fnmatch.fnmatch(target, pattern))
    return next(styles, "")


def _default_spec(weight: Tensor, style: str, mesh: Mesh) -> Spec:
    spec: list[Axis | None] = [None] * weight.dim()
    # A linear layer's weight is [outputs, inputs], and an embedding's [words, width].
    by_output = ("colwise" in style) != style.startswith("embedding")
    if ("colwise" in style or "rowwise" in style) and (weight.dim() > 1 or by_output):
        spec[max(weight.dim() - 2, 0) if by_output else -1] = _TENSOR_AXIS
    first, size = next(iter(mesh.shape().items()))
    free = [i for i, length in enumerate(weight.shape) if spec[i] is None and length % size == 0]
    if free and first != _TENSOR_AXIS:
        spec[free[0]] = first
    return spec


def _move(tensor: Tensor, mesh: Mesh, spec: Spec) -> None:
    """In place, so that modules which share the tensor go on doing so."""
    if tensor.device.type != "tpu":
        sharded = mark_sharding(torch.empty(tensor.shape, dtype=tensor.dtype, device="tpu"), mesh, spec)
        if not tensor.is_meta:
            sharded.copy_(tensor.detach())
        if isinstance(tensor, nn.Parameter):
            sharded = nn.Parameter(sharded, tensor.requires_grad)
            sharded.grad = None if tensor.grad is None else tensor.grad.to("tpu")
        vars(sharded).update(vars(tensor))
        torch.utils.swap_tensors(tensor, sharded)
    mark_sharding(tensor, mesh, spec)
