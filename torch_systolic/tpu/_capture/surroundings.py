"""Finds the modules, optimizers and tensors that a function can reach, and the places that hold them."""

import dis
import functools
import sysconfig
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

_SETTINGS = (bool, int, float, str, type(None), torch.dtype)
_STANDARD_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Steps through plain objects and containers. A dataset is long, and holds no module.
_MOST_DEPTH = 6
_MOST_ITEMS = 4096


class Place(NamedTuple):
    """An entry of a dict, or a closure's cell."""

    owner: dict[Any, Any] | CellType
    key: Any
    name: str

    def value(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.key)
        return self.owner.cell_contents if self.owner != CellType() else None


class Surroundings:
    def __init__(self, roots: Iterable[object]) -> None:
        # A capture is stale once one of these holds something else. Loose ones count only if it reads their tensor.
        self.places: list[Place] = []
        self.loose_places: list[Place] = []
        # And once one of these has another length.
        self.containers: list[tuple[Any, str]] = []
        self.tensors: list[torch.Tensor] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        # By id.
        self.objects: dict[int, object] = {}
        waiting = [(root, 0) for root in roots]
        for value, depth in waiting:
            if id(value) not in self.objects and depth <= _MOST_DEPTH and not isinstance(value, _SETTINGS):
                self.objects[id(value)] = value
                is_ours = isinstance(value, nn.Module | torch.optim.Optimizer)
                waiting += [(part, 0 if is_ours else depth + 1) for part in self._parts_of(value)]

    def _parts_of(self, value: object) -> Iterable[object]:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            return self._module(value)
        elif isinstance(value, torch.optim.Optimizer):
            return self._optimizer(value)
        elif isinstance(value, FunctionType):
            return self._function(value)
        elif isinstance(value, MethodType):
            return value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, list | tuple | set):
            return value if len(value) <= _MOST_ITEMS else ()
        elif isinstance(value, dict):
            return self._loose(value, "the entry") if len(value) <= _MOST_ITEMS else ()
        elif not isinstance(value, type | ModuleType | torch.optim.lr_scheduler.LRScheduler):
            attributes = getattr(value, "__dict__", None)
            return self._loose(attributes, type(value).__name__) if isinstance(attributes, dict) else ()
        return ()

    def _watch(self, owner: dict[Any, Any], keys: Iterable[Any], name: str) -> list[object]:
        places = [Place(owner, key, f"{name}.{key}" if isinstance(key, str) else name) for key in keys]
        self.places += places
        self.containers.append((owner, f"{name}'s list of attributes"))
        return [place.value() for place in places]

    def _loose(self, owner: dict[Any, Any], name: str) -> Iterable[object]:
        """An object of the user's may count steps or keep the last loss, which no capture depends on."""
        for key, value in owner.items():
            if isinstance(value, torch.Tensor):
                self.loose_places.append(Place(owner, key, f"{name} {key!r}"))
            elif isinstance(value, nn.Module | torch.optim.Optimizer):
                self.places.append(Place(owner, key, f"{name} {key!r}"))
        return list(owner.values())

    def _module(self, module: nn.Module) -> list[object]:
        attributes, name = vars(module), type(module).__name__
        parts = self._watch(attributes, [key for key in attributes if key not in _STANDARD_ATTRIBUTES], name)
        for members in (module._parameters, module._buffers, module._modules):
            parts += self._watch(members, members, name)
        for hooks in (attributes[kind] for kind in _HOOKS):
            parts += self._watch(hooks, hooks, f"a hook of {name}")
        forward = getattr(type(module), "forward", None)
        return [*parts, forward] if _is_users(forward) else parts

    def _optimizer(self, optimizer: torch.optim.Optimizer) -> list[object]:
        self.optimizers.append(optimizer)
        name = type(optimizer).__name__
        self.places += [Place(vars(optimizer), key, f"{name}.{key}") for key in ("state", "param_groups")]
        self.containers.append((optimizer.param_groups, f"{name}.param_groups"))
        self._watch(optimizer.state, optimizer.state, f"{name}.state")
        parts = []
        for state in optimizer.state.values():
            parts += self._watch(state, state, f"{name}.state") if isinstance(state, dict) else []
        for group in optimizer.param_groups:
            self._watch(group, [key for key in group if key != "lr"], name)
            self.containers.append((group["params"], f"{name}'s parameters"))
            parts += group["params"]
        return parts

    def _function(self, function: FunctionType) -> list[object]:
        places = [
            Place(cell, None, f"the variable {name}")
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ]
        if not _is_users(function):
            # A decorator's wrapper, which leads to the user's function.
            return [place.value() for place in places]
        names = sorted(set(_globals_of(function.__code__)) & function.__globals__.keys())
        places += [Place(function.__globals__, name, f"the variable {name}") for name in names]
        self.places += places
        return [function.__defaults__, function.__kwdefaults__, *(place.value() for place in places)]


def _is_users(function: object) -> bool:
    return isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(_LIBRARIES)


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)
