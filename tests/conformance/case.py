"""One call that runs on both devices, and how its arguments get there."""

import copy
import dataclasses
from collections.abc import Callable

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map


@dataclasses.dataclass(frozen=True)
class OnHost:
    """An argument that PyTorch wants on the CPU wherever the others are."""

    value: object


@dataclasses.dataclass(frozen=True)
class Case:
    number: int
    function: Callable
    args: tuple
    kwargs: dict
    # Maps (result, *args, **kwargs) to what all right results have in common. None means that just one is right.
    invariants: Callable | None = None
    # Arguments of the harness's own, which go before the sample's and are placed like them.
    leading: tuple = ()

    def run(self, device, *, in_double=False, shard=None):
        """Calls the function on fresh copies of the arguments, each of which `shard` may mark."""
        arguments = (*self.leading, *self.args), self.kwargs
        args, kwargs = tree_map(_Placer(device, in_double, shard or (lambda x: x)), arguments, is_leaf=_is_packed)
        return self.function(*args, **kwargs)

    def essence(self, result):
        return self.invariants(result, *self.args, **self.kwargs) if self.invariants else result

    def __str__(self):
        args, kwargs = tree_map(_Brief, (self.args, self.kwargs), is_leaf=_is_packed)
        return f"#{self.number}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"


def _is_packed(value):
    return isinstance(value, PackedSequence)


class _Brief:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        if isinstance(self.value, torch.Tensor):
            return f"{str(self.value.dtype).removeprefix('torch.')}{list(self.value.shape)}"
        return "PackedSequence" if _is_packed(self.value) else " ".join(repr(self.value).split())


class _Placer:
    """Copies arguments to a device. Tensors keep their strides and offsets, and those that share memory still do."""

    def __init__(self, device, in_double, shard):
        self.shard = shard
        self.device = device
        self.in_double = in_double
        self.tensors = {}
        self.storages = {}

    def __call__(self, value):
        if isinstance(value, torch.Tensor):
            if id(value) not in self.tensors:
                self.tensors[id(value)] = self._tensor(value.detach()).requires_grad_(value.requires_grad)
            return self.tensors[id(value)]
        if isinstance(value, torch.nn.Module):
            module = copy.deepcopy(value).to(self.device)
            for tensor in module.state_dict().values():
                self.shard(tensor)
            return module.double() if self.in_double else module
        if isinstance(value, PackedSequence):
            return value._replace(data=self(value.data)).to(self.device)
        if isinstance(value, OnHost):
            return value.value
        if isinstance(value, torch.dtype):
            return self._dtype(value)
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return type(value)(self.device)
        return value

    def _dtype(self, dtype):
        if self.in_double and (dtype.is_complex or dtype.is_floating_point):
            return torch.complex128 if dtype.is_complex else torch.float64
        return dtype

    def _copy(self, tensor):
        return tensor.to(self.device, self._dtype(tensor.dtype), copy=True)

    def _tensor(self, tensor):
        if tensor.layout != torch.strided or tensor.numel() == 0:
            return self._copy(tensor)
        if tensor.is_conj():
            return self._tensor(tensor.conj()).conj()
        if tensor.is_neg():
            return self._tensor(tensor._neg_view())._neg_view()
        key = (tensor.untyped_storage().data_ptr(), tensor.dtype)
        if key not in self.storages:
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            is_whole = tensor.is_contiguous() and tensor.numel() == count
            self.storages[key] = self.shard(self._copy(tensor if is_whole else tensor.as_strided([count], [1], 0)))
        return self.storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
