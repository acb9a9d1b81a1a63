"""Sparse COO tensors, as far as embeddings' gradients and the optimizers for them need. Other ops are refused."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_systolic._kernels.composite import Kernel

aten = torch.ops.aten

# ATen's kernels for these only hold and hand out two dense tensors, whatever their device.
_STRUCTURAL = (
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty.memory_format", "empty_like"),
    *("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_"),
    *("clone", "copy_", "copy_sparse_to_sparse_", "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_"),
    *("zero_", "neg", "neg_"),
)


def _structural(name: str, *arguments: Any, **options: Any) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")._op_dk(
        torch.DispatchKey.SparseCPU, *arguments, **options
    )


def _like(model: Tensor, indices: Tensor, values: Tensor, is_coalesced: bool) -> Tensor:
    result: Tensor = aten._sparse_coo_tensor_unsafe(
        indices, values, model.shape, dtype=values.dtype, layout=torch.sparse_coo, device=values.device
    )
    return result._coalesced_(is_coalesced)


def _coalesce(x: Tensor) -> Tensor:
    indices, values = x._indices(), x._values()
    if len(values) < 2:
        return _like(x, indices.clone(), values.clone(), True)
    flat = indices[0]
    for row, size in zip(indices[1:], x.shape[1:], strict=False):
        flat = flat * size + row
    distinct, places = flat.unique(return_inverse=True)
    sums = values.new_zeros(len(distinct), *values.shape[1:]).index_add_(0, places, values)
    if len(indices) == 1:
        return _like(x, distinct[None], sums, True)
    return _like(x, indices.new_zeros(len(indices), len(distinct)).index_copy_(1, places, indices), sums, True)


def _add_(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    if not (isinstance(other, Tensor) and other.is_sparse):
        raise RuntimeError("add(sparse, dense) is not supported. Use add(dense, sparse) instead")
    if x.shape != other.shape:
        raise RuntimeError(f"add: the sizes {list(x.shape)} and {list(other.shape)} must be equal for a sparse tensor")
    values = (other._values() * alpha).to(x.dtype)
    if not x.is_sparse:
        return x.index_put_(tuple(other._indices()), values, accumulate=True)
    if x._nnz() == 0:
        return x.copy_(_like(x, other._indices(), values, other.is_coalesced()))
    return x.copy_(_like(x, torch.cat([x._indices(), other._indices()], 1), torch.cat([x._values(), values]), False))


def _add(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    return _add_(x.to(torch.result_type(x, other), copy=True), other, alpha=alpha)


def _scaled(op: Kernel, x: Any, factor: Any) -> Tensor:
    if op is torch.mul and not (isinstance(x, Tensor) and x.is_sparse):
        x, factor = factor, x
    if not x.is_sparse or (isinstance(factor, Tensor) and (factor.is_sparse or factor.dim())):
        raise NotImplementedError("on the tpu device a sparse tensor is scaled only by a number; use .to_dense()")
    return _like(x, x._indices().clone(), op(x._values(), factor), x.is_coalesced())


def _mask(x: Tensor, mask: Tensor) -> Tensor:
    return _like(mask, mask._indices().clone(), x.to_dense()[tuple(mask._indices())], mask.is_coalesced())


def _to_dense(x: Tensor, dtype: torch.dtype | None = None, _masked_grad: bool | None = None) -> Tensor:
    return _add_(x._values().new_zeros(x.shape, dtype=dtype), x)


def bag_backward(usual: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    """`usual` is autograd's kernel, which leads to the device's own for the dense gradient."""
    if not arguments[9]:
        return usual.call_boxed(keys, *arguments)
    grad, indices, offsets, bags, sizes, _, rows, by_frequency, mode, _, *others = arguments
    return aten._embedding_bag_sparse_backward(grad, indices, offsets, bags, sizes, rows, by_frequency, mode, *others)


KERNELS: dict[str, Kernel] = {
    **{name: functools.partial(_structural, name) for name in _STRUCTURAL},
    "_coalesce": _coalesce,
    "_to_dense": _to_dense,
    "sparse_mask": _mask,
    "add.Tensor": _add,
    "add_.Tensor": _add_,
    "sub.Tensor": lambda x, other, *, alpha=1: _add(x, other, alpha=-alpha),
    "sub_.Tensor": lambda x, other, *, alpha=1: _add_(x, other, alpha=-alpha),
    "mul.Tensor": functools.partial(_scaled, torch.mul),
    "div.Tensor": functools.partial(_scaled, torch.div),
    "mul.out": lambda x, factor, *, out: out.copy_(_scaled(torch.mul, x, factor)),
    "div.out": lambda x, factor, *, out: out.copy_(_scaled(torch.div, x, factor)),
    "mul_.Tensor": lambda x, factor: x.copy_(_scaled(torch.mul, x, factor)),
    "div_.Tensor": lambda x, factor: x.copy_(_scaled(torch.div, x, factor)),
    "pow.Tensor_Scalar": lambda x, exponent: _scaled(torch.pow, x.coalesce(), exponent),
}
