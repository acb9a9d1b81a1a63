"""Refuses a float that becomes an integer too small for it. C++ leaves the result undefined."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def _check_range(source, dtype):
    if not source.is_floating_point() or dtype.is_floating_point or dtype == torch.bool:
        return
    whole, info = source.double().trunc(), torch.iinfo(dtype)
    if not ((whole >= info.min) & (whole < info.max + 1.0)).all():
        raise ValueError(f"a value is outside the range of {dtype}")


class DefinedConversions(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op in (aten._to_copy.default, aten.copy_.default, aten.fill_.Tensor):
            _check_range(args[0 if op is aten._to_copy.default else 1], result.dtype)
        return result
