"""Has optimizers, schedulers, `GradScaler` and `AveragedModel` leave snapshots in the journal of training steps.

`torch.tpu.capture` follows them through the same hooks. The patch is applied when the device starts.
Only optimizers have hooks, so the others' methods are wrapped.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Protocol

import torch
import wrapt
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_systolic import _C
from torch_systolic._patches import _journal


@dataclasses.dataclass
class _Notes:
    """What is known of one optimizer."""

    # The parameters that had state before the update that is running, if its step is in doubt.
    with_state: set[int] | None = None
    updates_since_schedule: int = 0


_notes: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Notes] = weakref.WeakKeyDictionary()


class Follower(Protocol):
    def before_update(self, optimizer: torch.optim.Optimizer) -> None: ...
    def after_update(self) -> None: ...
    def before_schedule(self, scheduler: Any, step: Callable[[], None]) -> None: ...


class _Following(threading.local):
    follower: Follower | None = None


_following = _Following()


@contextlib.contextmanager
def followed_by(follower: Follower | None) -> Iterator[None]:
    """Tells `follower` of this thread's optimizers and schedulers, in place of the journal."""
    outer, _following.follower = _following.follower, follower
    try:
        yield
    finally:
        _following.follower = outer


def apply(optim: ModuleType) -> None:
    schedulers = [
        kind
        for kind in vars(optim.lr_scheduler).values()
        if isinstance(kind, type) and issubclass(kind, optim.lr_scheduler.LRScheduler) and "step" in vars(kind)
    ]
    scaler, averaged = torch.amp.grad_scaler.GradScaler, optim.swa_utils.AveragedModel
    _ = scaler.unscale_, scaler.step, averaged.update_parameters
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)
    for kind in schedulers:
        wrapt.wrap_function_wrapper(kind, "step", _step_scheduler)
    wrapt.wrap_function_wrapper(scaler, "unscale_", _use_scaler)
    wrapt.wrap_function_wrapper(scaler, "step", _use_scaler)
    wrapt.wrap_function_wrapper(averaged, "update_parameters", _update_average)


def _is_ours(optimizer: torch.optim.Optimizer) -> bool:
    if torch.compiler.is_compiling():
        return False
    return any(group["params"] and group["params"][0].device.type == "tpu" for group in optimizer.param_groups)


def _snapshot(values: dict[Any, Any], keys: Callable[[Any], bool] = lambda _: True) -> _journal.Restore:
    """The device keeps its own tensors right, and holding one here would keep its memory from being reused."""
    names = set(values)
    plain = {name: value for name, value in values.items() if keys(name) and not isinstance(value, torch.Tensor)}
    counts = {
        name: value.item()
        for name, value in values.items()
        if keys(name) and isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1
    }

    def restore() -> None:
        for name in values.keys() - names:
            del values[name]
        values.update(plain)
        for name in counts.keys() & values.keys():
            values[name].detach().fill_(counts[name])

    return restore


def _all_of(restores: list[_journal.Restore]) -> _journal.Restore:
    def restore() -> None:
        for one in restores:
            one()

    return restore


def snapshot_of_optimizer(optimizer: torch.optim.Optimizer) -> _journal.Restore:
    # The settings in `defaults` are the user's and the scheduler's to change.
    settings = getattr(optimizer, "defaults", ())
    groups = [_snapshot(group, lambda name: name not in settings) for group in optimizer.param_groups]
    states = [_snapshot(state) for state in optimizer.state.values() if isinstance(state, dict)]
    return _all_of([_snapshot(optimizer.state), *states, *groups, lambda: _forget_scale(optimizer)])


def snapshot_of_scheduler(scheduler: Any) -> _journal.Restore:
    parts = [vars(part) for part in _with_parts(scheduler)]
    return _all_of([_snapshot(values) for values in parts + scheduler.optimizer.param_groups])


def _before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _is_ours(optimizer):
        return
    notes = _notes.setdefault(optimizer, _Notes())
    is_in_doubt = _journal.record(lambda: _all_of([snapshot_of_optimizer(optimizer), _snapshot(vars(notes))]))
    notes.updates_since_schedule += 1
    notes.with_state = set(map(id, optimizer.state)) if is_in_doubt else None
    if _following.follower:
        _following.follower.before_update(optimizer)
    elif _C.is_capturing() and not all(map(_counts_on_device, optimizer.param_groups)):
        raise RuntimeError(
            f"a Graph would freeze the step count of this {type(optimizer).__name__}; make it with capturable=True, or "
            "use torch.tpu.capture()"
        )


def _counts_on_device(group: dict[str, Any]) -> bool:
    return bool(group.get("fused") or group.get("capturable", "lr_decay" not in group))


def _after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """State that the update created has no old contents to keep, so the step must be known to succeed."""
    if not _is_ours(optimizer):
        return
    if _following.follower:
        _following.follower.after_update()
    before = _notes.get(optimizer, _Notes()).with_state
    if before is not None and len(before) != len(optimizer.state) and not _C.confirm_step():
        for weight in [weight for weight in optimizer.state if id(weight) not in before]:
            del optimizer.state[weight]


def _forget_scale(optimizer: torch.optim.Optimizer) -> None:
    """GradScaler lends a fused optimizer these for one call, and would take a leftover for the user's own scale."""
    if vars(optimizer).pop("found_inf", None) is not None:
        vars(optimizer).pop("grad_scale", None)


def _with_parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _with_parts(part)


def _step_scheduler(step: Callable[..., Any], scheduler: Any, arguments: Any, options: Any) -> Any:
    # A scheduler's constructor takes a first step.
    if not _is_ours(scheduler.optimizer) or getattr(scheduler, "_is_initial", False):
        return step(*arguments, **options)
    if _following.follower:
        _following.follower.before_schedule(scheduler, functools.partial(scheduler.step, *arguments, **options))
        with followed_by(None):
            return step(*arguments, **options)
    notes = _notes.setdefault(scheduler.optimizer, _Notes())
    follows_each_update, notes.updates_since_schedule = notes.updates_since_schedule <= 1, 0
    if not _journal.record(functools.partial(snapshot_of_scheduler, scheduler), follows_each_update):
        return step(*arguments, **options)
    with _journal.covering_inner_calls():
        return step(*arguments, **options)


def _use_scaler(method: Callable[..., Any], scaler: Any, arguments: Any, options: Any) -> Any:
    """Between two steps a scaler remembers nothing of its optimizers. Otherwise it would skip its next unscaling."""
    if scaler._device != "tpu" or not scaler.is_enabled():
        return method(*arguments, **options)

    def reset() -> None:
        scaler._per_optimizer_states.clear()

    _journal.record(lambda: reset)
    failures = _journal.failure_count()
    try:
        return method(*arguments, **options)
    finally:
        # The failure may be that of an earlier step, which has interrupted this one.
        if _journal.failure_count() != failures:
            reset()


def _update_average(update: Callable[..., Any], average: Any, arguments: Any, options: Any) -> Any:
    if not torch.compiler.is_compiling() and any(weight.device.type == "tpu" for weight in average.parameters()):
        _journal.record(lambda: _snapshot(average._buffers))
    return update(*arguments, **options)
