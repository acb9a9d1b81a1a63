"""Has `torch.optim` keep its arithmetic on the device while a function is being captured.

A plain optimizer computes its step size in Python, from its rate and step counts, which a replay would freeze. For the
length of its `step()`, it gets the settings that CUDA graphs ask for, and its rate as a tensor. Its counts stay on the
device afterwards.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import optim

from torch_systolic._patches import _journal, training_state

Group = dict[str, Any]

_FUSED = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
_CAPTURABLE = (optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop)


def _settings_for(optimizer: optim.Optimizer, group: Group) -> Group:
    if isinstance(optimizer, _FUSED) and all(weight.is_floating_point() for weight in group["params"]):
        return {"fused": True, "foreach": False}
    return {"capturable": True} if isinstance(optimizer, (*_CAPTURABLE, optim.Adam)) else {}


def takes_rate_as_input(optimizer: optim.Optimizer, group: Group) -> bool:
    """Adadelta passes its rate as `alpha`, which must be a number. A rate on the device is state like any other."""
    is_on_device = isinstance(group.get("lr"), torch.Tensor) and not group["lr"].is_cpu
    return bool(_settings_for(optimizer, group)) and not isinstance(optimizer, optim.Adadelta) and not is_on_device


def rate_of(group: Group) -> torch.Tensor:
    is_double = bool(group["params"]) and group["params"][0].dtype == torch.float64
    return torch.scalar_tensor(float(group["lr"]), dtype=torch.float64 if is_double else torch.float32, device="cpu")


def fixed_rate_of(group: Group) -> object:
    rate = group.get("lr")
    if not isinstance(rate, torch.Tensor):
        return rate
    return float(rate) if rate.is_cpu else id(rate)


class Updates:
    """Follows the optimizers and schedulers of one traced call."""

    def __init__(self, groups: list[Group], device: torch.device) -> None:
        self._device = device
        self._first_rates = {id(group): float(group["lr"]) for group in groups}
        # By the id of a group: what stands for its rate.
        self.stand_ins: dict[int, torch.Tensor] = {}
        self.optimizers: list[optim.Optimizer] = []
        # The rates that the graph has as numbers.
        self.fixed_rates: list[tuple[Group, Any]] = []
        self.schedules: list[Callable[[], None]] = []
        self._restores: list[_journal.Restore] = []
        self.obstacle: str | None = None
        self._settings = contextlib.ExitStack()

    def before_update(self, optimizer: optim.Optimizer) -> None:
        self.optimizers.append(optimizer)
        self._restores.append(training_state.snapshot_of_optimizer(optimizer))
        for group in optimizer.param_groups:
            settings = _settings_for(optimizer, group)
            for weight in group["params"] if settings else ():
                state = optimizer.state.get(weight, {})
                state.update({name: one.to(self._device) for name, one in state.items() if _is_count(one)})
            if id(group) in self.stand_ins and self._first_rates[id(group)] == float(group["lr"]):
                settings["lr"] = self.stand_ins[id(group)]
            elif self.schedules or id(group) in self.stand_ins:
                self.obstacle = "it changes the learning rate before the optimizer's step"
            else:
                self.fixed_rates.append((group, fixed_rate_of(group)))
            self._settings.callback(group.update, {name: group[name] for name in settings})
            group.update(settings)

    def after_update(self) -> None:
        self._settings.close()

    def before_schedule(self, scheduler: Any, step: Callable[[], None]) -> None:
        self._restores.append(training_state.snapshot_of_scheduler(scheduler))
        self.schedules.append(step)

    def undo(self) -> None:
        while self._restores:
            self._restores.pop()()

    def check_rates(self, groups: list[Group]) -> None:
        if not self.schedules and any(float(group["lr"]) != self._first_rates[id(group)] for group in groups):
            self.obstacle = "it sets the learning rate itself; do that outside it, or step a scheduler"


def _is_count(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dim() == 0
