"""`torch.tpu.pallas`: JAX functions, and the Pallas kernels in them, as PyTorch ops."""

import functools
import inspect
import pickle
import typing
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Any

import torch
from torch import Tensor

from torch_systolic._kernels import derivatives, jax_export
from torch_systolic._kernels.jax_export import jax

__all__ = ["jax_op"]

_KEPT_EXPORTS = 256


def jax_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    donate_argnums: Sequence[int] | int | None = None,
    mesh: Any = None,
    input_partition_specs: Any = None,
) -> Any:
    """Makes a `torch.library` custom op of a JAX function. Without `fn` it is a decorator.

    Args:
        name: `"namespace::op"`.
        fn: Arguments that are annotated `jax.Array` take tensors. Those annotated `int`, `float`, `bool`, `str` or a
            list of these are static, and each new value is exported again. It returns an array or several.
        donate_argnums: The arrays whose memory the results may take. The runtime donates any that no tensor still
            holds, so these are only checked, and a tensor that you keep stays readable.
        mesh: Must be None.
        input_partition_specs: Must be None.
    """
    if mesh is not None or input_partition_specs is not None:
        raise NotImplementedError("jax_op takes no mesh; call the op on each rank's own shard, such as x.to_local()")
    if fn is None:
        return functools.partial(jax_op, name, donate_argnums=donate_argnums)
    kernel = _Kernel(name, fn)
    parameters = list(kernel.signature.parameters.values())
    for place in [donate_argnums] if isinstance(donate_argnums, int) else donate_argnums or ():
        if not (0 <= place < len(parameters) and parameters[place].annotation in (Tensor, Tensor | None)):
            raise ValueError(f"donate_argnums has {place}; give the position of an argument that is a jax.Array")

    def run(*args: Any, **kwargs: Any) -> Any:
        exported, tensors = kernel.export(args, kwargs)
        return kernel.nested(exported, exported(tensors))

    def fake(*args: Any, **kwargs: Any) -> Any:
        exported, tensors = kernel.export(args, kwargs)
        return kernel.nested(exported, [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in exported.results])

    run.__signature__ = kernel.signature  # type: ignore[attr-defined]
    op = torch.library.custom_op(name, run, mutates_args=())
    op.register_fake(fake)
    derivatives.guard_forward_mode(op._opoverload, op._lib)
    return op


def _for_torch(annotation: Any) -> Any:
    """The annotation with Tensor in the place of jax.Array."""
    origin, parts = typing.get_origin(annotation), tuple(map(_for_torch, typing.get_args(annotation)))
    if origin in (typing.Union, UnionType):
        return functools.reduce(lambda a, b: a | b, parts)
    return Tensor if annotation is jax.Array else origin[parts] if origin else annotation


class _Kernel:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function
        own = inspect.signature(function, eval_str=True)
        parameters = [one.replace(annotation=_for_torch(one.annotation)) for one in own.parameters.values()]
        if bare := [one.name for one in parameters if one.annotation is own.empty]:
            raise ValueError(f"annotate the argument {bare[0]!r} of {name}: jax.Array for a tensor, or else its type")
        returned = Tensor if own.return_annotation is own.empty else _for_torch(own.return_annotation)
        self.signature = own.replace(parameters=parameters, return_annotation=returned)
        self._exported = functools.lru_cache(_KEPT_EXPORTS)(self._export)

    def export(self, args: Any, kwargs: Any) -> tuple[jax_export.Exported, list[Tensor]]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        leaves, layout = jax.tree.flatten(dict(bound.arguments))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not tensors or any(tensor.device.type != "tpu" for tensor in tensors):
            devices = sorted({str(tensor.device) for tensor in tensors})
            raise RuntimeError(f'{self._name} runs on the tpu device, but its tensors are on {devices}; use .to("tpu")')
        # As a key they must differ wherever their types or bits do. `==` takes -0.0 for 0.0 and True for 1, and no NaN
        # for itself.
        statics = pickle.dumps([None if isinstance(leaf, Tensor) else _fixed(leaf) for leaf in leaves])
        return self._exported(layout, statics, jax_export.types_of(tensors), jax_export.target()), tensors

    def _export(self, layout: Any, statics: bytes, types: jax_export.Types, target: jax_export.Target) -> Any:
        def of_arrays(*arrays: Any) -> Any:
            given = iter(arrays)
            values = jax.tree.unflatten(layout, [next(given) if one is None else one for one in pickle.loads(statics)])
            bound = inspect.BoundArguments(self.signature, {name: values[name] for name in self.signature.parameters})
            return self._function(*bound.args, **bound.kwargs)

        try:
            return jax_export.export(of_arrays, types, target.for_tpu)
        except Exception as error:
            given = ", ".join(f"{dtype} {list(shape)}" for shape, dtype in types)
            raise RuntimeError(f"JAX cannot export {self._name} for {given}: {error}") from error

    def nested(self, exported: jax_export.Exported, results: list[Tensor]) -> Any:
        nested, declared = jax.tree.unflatten(exported.layout, results), self.signature.return_annotation
        if isinstance(nested, Tensor) != (declared is Tensor):
            raise TypeError(
                f"{self._name} gives {exported.layout}; annotate that, as in `-> tuple[jax.Array, jax.Array]`"
            )
        return nested if declared is Tensor else (typing.get_origin(declared) or tuple)(nested)


def _fixed(value: Any) -> Any:
    """Under torch.compile a number can be symbolic, and the graph then holds for this value alone."""
    plain: Any = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return plain(value) if plain else value
