"""Has the CPU treat subnormal numbers as docs/differences.md says that the device does."""

import contextlib
import math

import torch
from torch.overrides import TorchFunctionMode


def _at_least_normal(number):
    tiny = torch.finfo(torch.float32).tiny
    return math.copysign(tiny, number) if isinstance(number, float) and 0 < abs(number) < tiny else number


class _NormalGuards(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.__name__ in ("add", "clamp") and args[0].dtype != torch.float64:
            args, kwargs = map(_at_least_normal, args), {name: _at_least_normal(x) for name, x in kwargs.items()}
        return function(*args, **kwargs)


@contextlib.contextmanager
def subnormals_as_on_the_device():
    """Those in tensors are zero. A Python number that is added or is a bound is the smallest normal one."""
    torch.set_flush_denormal(True)
    try:
        with _NormalGuards():
            yield
    finally:
        torch.set_flush_denormal(False)
