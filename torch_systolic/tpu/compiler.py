"""Options for XLA's compiler."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from torch_systolic import _C
from torch_systolic._runtime.setting import Setting
from torch_systolic.tpu._devices import init

Option = bool | int | float | str

_EXCESS_PRECISION = "xla_allow_excess_precision"
_EFFORTS = ("xla_optimization_level", "xla_memory_fitting_level")
# xla.ExecutionOptions.EffortLevel
_EFFORT_LEVELS = {"O0": 9, "O1": 19, "O2": 29, "O3": 39}

# Those that hold outside any block.
_lasting: dict[str, Option] = {}
_options: Setting[dict[str, Option]] = Setting(
    _lasting, lambda stack: _C.set_compiler_options({name: value for one in stack for name, value in one.items()})
)


def _allows_excess_precision() -> bool:
    return _EXCESS_PRECISION in _lasting


def _allow_excess_precision(allowed: bool) -> None:
    if not isinstance(allowed, bool):
        raise TypeError(f"allow_excess_precision is {allowed!r}; set it to True or False")
    if allowed != _allows_excess_precision():
        # The block's end runs what was recorded earlier as it would have run, and then applies the change.
        with custom_compiler_options({}):
            _lasting.clear()
            _lasting.update({_EXCESS_PRECISION: True} if allowed else {})


@contextlib.contextmanager
def custom_compiler_options(options: Mapping[str, Option]) -> Iterator[None]:
    """XLA's flags, by name, for every program that any thread launches inside a `with` block.

    Work that is pending at the block's end is launched then. An inner block adds to the options of an outer one.
    """
    if not isinstance(options, Mapping):
        raise TypeError(f"expected a dict from the names of XLA's flags to values but got {options!r}")
    own = {name: _value_for_xla(name, value) for name, value in options.items()}
    init()
    with _options.block(own):
        yield
        _launch_pending_work()


def _launch_pending_work() -> None:
    for index in range(_C.device_count()):
        _C.launch_pending(torch.device("tpu", index), of_all_threads=True)


def _value_for_xla(name: object, value: object) -> Option:
    if not isinstance(name, str) or not isinstance(value, Option):
        raise TypeError(f"the compiler option {name!r} is {value!r}; name it by a str, and give a bool, number or str")
    if name in _EFFORTS:
        if value not in _EFFORT_LEVELS:
            raise ValueError(f"{name} is {value!r}; set it to one of {', '.join(_EFFORT_LEVELS)}")
        return _EFFORT_LEVELS[str(value)]
    if isinstance(value, int) and value.bit_length() > 63:
        raise ValueError(f"{name} is {value}; give a number that fits in 64 bits")
    # As text, XLA reads only "True" and "False".
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
