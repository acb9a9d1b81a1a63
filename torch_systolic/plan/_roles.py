"""What each array is for."""

import gc
from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_systolic import _C
from torch_systolic.plan._costs import Array
from torch_systolic.plan._findings import Role

_COPYING_OPS = ("copy", "all_gather", "allgather")


def _form(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """It is the same for a transposed array."""
    return tuple(sorted(size for size in sizes if size != 1))


def _parts(tensor: object) -> Iterator[Tensor]:
    """The plain tensors on the device that a DTensor or a quantised weight is made of."""
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _parts(getattr(tensor, name))
    elif isinstance(tensor, Tensor) and tensor.device.type == "tpu" and not tensor.is_sparse:
        yield tensor


class Roles:
    def __init__(self) -> None:
        # Storages are known by their ids.
        self._by_storage: dict[int, Role] = {}
        self._trained: set[int] = set()
        self._weight_forms: set[tuple[int, ...]] = set()

    def look_around(self) -> None:
        """Finds the modules and optimizers that exist now. PyTorch keeps no list of them, and the collector does."""
        for one in [one for one in gc.get_objects() if issubclass(type(one), (nn.Module, Optimizer))]:
            # It may be half built.
            fields = vars(one)
            if isinstance(one, nn.Module):
                self._note("weights", [*fields.get("_parameters", {}).values(), *fields.get("_buffers", {}).values()])
            elif "state" in fields:
                self._note(
                    "weights", [weight for group in fields.get("param_groups", []) for weight in group["params"]]
                )
                states = (state.values() for state in fields["state"].values() if isinstance(state, dict))
                self._note("optimizer state", [value for values in states for value in values])

    def _note(self, role: Role, tensors: list[Tensor | None]) -> None:
        for tensor in tensors:
            for part in _parts(tensor):
                self._by_storage[storage := _C.storage_id(part)] = role
                if isinstance(tensor, nn.Parameter):
                    self._weight_forms |= {_form(tuple(tensor.shape)), _form(tuple(part.shape))}
                    self._trained |= {storage} if tensor.requires_grad else set()
        self._by_storage.pop(0, None)

    def is_trained(self, storage: int) -> bool:
        return storage != 0 and storage in self._trained

    def of(self, array: Array, storage: int = 0, *, is_kept: bool = True, is_saved: bool = True) -> Role:
        """`is_kept` says that more than the backward pass uses it, and `is_saved` that the backward pass may."""
        if role := self._by_storage.get(storage):
            # On a mesh, this is the first that is seen of a tile's sizes.
            self._weight_forms.add(_form(array.sizes))
            return role
        is_like_a_weight = _form(array.sizes) in self._weight_forms or len(array.sizes) == 1
        if array.is_backward and not any(name in array.op for name in _COPYING_OPS[1:]):
            return "gradients" if is_like_a_weight and is_kept else "temporaries"
        # Autocast's and FSDP's copies of weights.
        if is_like_a_weight and any(name in array.op for name in _COPYING_OPS):
            return "temporaries"
        return "activations" if is_saved else "temporaries"
