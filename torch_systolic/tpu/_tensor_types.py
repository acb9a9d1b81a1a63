"""`torch.tpu.FloatTensor` and its kin: the classes that `Tensor.type()` names."""

from typing import Any

import torch


class _TensorType(type):
    """As with `torch.cuda.FloatTensor`, a call makes a plain tensor, and `isinstance` tests the device and dtype."""

    dtype: torch.dtype
    layout = torch.strided
    is_cuda = is_sparse = False

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device="tpu").new(*args, **kwargs)

    def __instancecheck__(cls, thing: object) -> bool:
        wanted = ("tpu", cls.dtype, cls.layout)
        return isinstance(thing, torch.Tensor) and (thing.device.type, thing.dtype, thing.layout) == wanted


def _type_for(name: str, dtype: torch.dtype) -> _TensorType:
    # `Tensor.type` looks a class up by its whole name.
    return _TensorType(f"torch.tpu.{name}", (), {"dtype": dtype, "__module__": "torch.tpu", "__qualname__": name})


BFloat16Tensor = _type_for("BFloat16Tensor", torch.bfloat16)
BoolTensor = _type_for("BoolTensor", torch.bool)
ByteTensor = _type_for("ByteTensor", torch.uint8)
CharTensor = _type_for("CharTensor", torch.int8)
DoubleTensor = _type_for("DoubleTensor", torch.float64)
FloatTensor = _type_for("FloatTensor", torch.float32)
HalfTensor = _type_for("HalfTensor", torch.float16)
IntTensor = _type_for("IntTensor", torch.int32)
LongTensor = _type_for("LongTensor", torch.int64)
ShortTensor = _type_for("ShortTensor", torch.int16)
