"""A tensor subclass that wraps others, as torchao's quantised weights do, is sharded by sharding those."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_systolic.tpu.spmd._mesh import Mesh, Spec


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Empty for a tensor that holds its own elements."""
    if not is_traceable_wrapper_subclass(tensor):
        return []
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for part in parts if isinstance(part, Tensor)]


def inner_spec(inner: Sequence[int], outer: Sequence[int], spec: Spec, mesh: Mesh) -> Spec:
    """Splits packed values and scales as nearly like the whole as their shapes allow."""
    result: list[Any] = [None] * len(inner)
    for dimension, entry in enumerate(spec):
        splits = mesh._splits((entry,), outer[dimension : dimension + 1])
        ways = math.prod(mesh._primes[axis] for _, axis in splits)
        same_size = [i for i, size in enumerate(inner) if size == outer[dimension] and len(inner) != len(outer)]
        for place in *same_size, dimension:
            if splits and place < len(inner) and result[place] is None and inner[place] % ways == 0:
                result[place] = entry
                break
    return result
