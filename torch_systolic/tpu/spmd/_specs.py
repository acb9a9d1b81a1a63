"""Chooses a spec for each parameter and buffer of a module."""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from torch_systolic.tpu.spmd._mesh import Axis, Mesh, Spec

_TENSOR_AXIS = "tensor"


@dataclass(frozen=True)
class Choice:
    name: str
    spec: Spec
    is_parameter: bool = False
    splits_batch: bool = False
    """Whether a product or a lookup with the tensor splits its batch over the mesh's first axis."""


def choose_specs(module: nn.Module, mesh: Mesh, rules: Mapping[str, Spec]) -> dict[Tensor, Choice]:
    """A lazy module's tensors have no shape yet, and get none. It raises for a rule that does not fit."""
    tensors = {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }
    if unused := [pattern for pattern in rules if not fnmatch.filter(tensors, pattern)]:
        raise ValueError(
            f"the rule {unused[0]!r} matches no parameter; their names are like {next(iter(tensors), '')!r}"
        )
    names: dict[Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        if not nn.parameter.is_lazy(tensor):
            names.setdefault(tensor, []).append(name)
    plan = _tensor_parallel_plan(module) if _TENSOR_AXIS in mesh.shape() else {}
    return {tensor: _choose(tensor, own, mesh, rules, plan) for tensor, own in names.items()}


def _choose(tensor: Tensor, names: list[str], mesh: Mesh, rules: Mapping[str, Spec], plan: Mapping[str, str]) -> Choice:
    """A tied weight has several names, and takes a rule or a plan for any of them."""
    is_parameter = isinstance(tensor, nn.Parameter)
    ruled = next((spec for pattern, spec in rules.items() if fnmatch.filter(names, pattern)), None)
    if ruled is not None:
        spec = ruled
    elif is_parameter:
        spec = _default_spec(tensor, next(filter(None, (_style_of(name, plan) for name in names[::-1])), ""), mesh)
    else:
        spec = (None,) * tensor.dim()
    first = next(iter(mesh.shape()))
    has_first = any(axis == 0 for _, axis in mesh._split_axes(spec, tensor.shape))
    is_gathered = has_first and first != _TENSOR_AXIS and (first == "fsdp" or ruled is None)
    return Choice(names[0], spec, is_parameter, is_parameter and is_gathered and tensor.dim() == 2)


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
