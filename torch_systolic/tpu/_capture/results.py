"""Takes the tensors out of what a function returns, so that the same structure can be built around fresh ones."""

import copy
from collections.abc import Callable, Container
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

Build = Callable[[list[torch.Tensor]], Any]


def take_apart(result: object, tensors: list[torch.Tensor], older: Container[int]) -> Build:
    """Appends the result's tensors. An object whose id is in `older` was there before the call, and stays itself."""
    parts: dict[int, Build | None] = {}

    def of_leaf(leaf: Any) -> Build:
        if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
            position = len(tensors)
            tensors.append(leaf)
            return lambda fresh: fresh[position]
        if isinstance(leaf, torch.Tensor):
            return lambda _: leaf.clone()
        is_plain = not hasattr(leaf, "__dict__") or isinstance(leaf, type | FunctionType | ModuleType)
        if is_plain or id(leaf) in older or id(leaf) in parts:
            return parts.get(id(leaf)) or (lambda _: leaf)
        parts[id(leaf)] = None
        count, attributes = len(tensors), of_tree(vars(leaf))
        parts[id(leaf)] = of_object(leaf, attributes) if len(tensors) > count else None
        return parts[id(leaf)] or (lambda _: leaf)

    def of_object(model: Any, attributes: Build) -> Build:
        """Such as the cache that a model of transformers returns."""
        empty = copy.copy(model)
        vars(empty).clear()

        def build(fresh: list[torch.Tensor]) -> Any:
            made = copy.copy(empty)
            vars(made).update(attributes(fresh))
            return made

        return build

    def of_tree(tree: object) -> Build:
        leaves, structure = pytree.tree_flatten(tree)
        builds = [of_leaf(leaf) for leaf in leaves]
        if structure.is_leaf():
            return builds[0]
        return lambda fresh: pytree.tree_unflatten([build(fresh) for build in builds], structure)

    return of_tree(result)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise RuntimeError(
            "a captured function's results cannot be differentiated; call backward() inside the function, or capture "
            "a function that includes it"
        )


_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def refusing_backward(result: torch.Tensor) -> torch.Tensor:
    """Plainly detached, it would silently leave its part out of a later loss's gradients."""
    refusing: torch.Tensor = _NoBackward.apply(_ANCHOR, [result])
    return refusing
