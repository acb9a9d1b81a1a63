"""Turns a JAX function into StableHLO that our programs link. Importing this imports JAX."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_systolic import _C
from torch_systolic._runtime import startup

try:
    import jax
    from jax.experimental.pallas import tpu as pallas_tpu
    from jax.interpreters import mlir
    from jaxlib.mlir import ir
except ImportError as error:
    raise ImportError("Pallas and JAX functions need JAX; run `pip install 'torch-systolic[pallas]'`") from error

# JAX only traces here. Left to choose, it would open the chip, which one client holds at a time.
if not jax.config.values["jax_platforms"]:
    jax.config.update("jax_platforms", "cpu")

__all__ = ["Exported", "Types", "export", "is_for_tpu", "jax", "types_of"]

Types = tuple[tuple[tuple[int, ...], torch.dtype], ...]


def types_of(tensors: Sequence[Tensor]) -> Types:
    return tuple((tuple(map(int, tensor.shape)), tensor.dtype) for tensor in tensors)


def is_for_tpu() -> bool:
    startup.start()
    return _C.platform() == "tpu"


class Exported(NamedTuple):
    name: str
    definitions: str
    results: Types
    # How the function nests its results.
    layout: Any

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        models = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in self.results]
        results: list[Tensor] = torch.ops.systolic.linked_call(self.name, self.definitions, tensors, models)
        return results


def export(function: Callable[..., Any], types: Types, for_tpu: bool) -> Exported:
    """For a TPU, Pallas kernels become `tpu_custom_call`. Otherwise they are interpreted, in plain StableHLO."""
    arguments = [jax.ShapeDtypeStruct(shape, str(dtype).removeprefix("torch.")) for shape, dtype in types]
    with _settings(types, for_tpu):
        # A new function, since JAX remembers traces.
        jitted = jax.jit(lambda *arrays: function(*arrays), keep_unused=True)
        exported = jax.export.export(jitted, platforms=["tpu" if for_tpu else "cpu"])(*arguments)
    if exported.ordered_effects or exported.unordered_effects:
        raise ValueError("it has effects, such as printing or a call back to Python, which an op cannot have")
    results = tuple((tuple(one.shape), getattr(torch, one.dtype.name)) for one in exported.out_avals)
    return Exported(*_as_private_functions(exported.mlir_module()), results, exported.out_tree)


def _settings(types: Types, for_tpu: bool) -> AbstractContextManager[Any]:
    with ExitStack() as stack:
        # TPU kernels do not lower with 64-bit defaults, so those are on only where an argument needs them.
        is_wide = any(dtype.itemsize == (16 if dtype.is_complex else 8) for _, dtype in types)
        stack.enter_context(jax.enable_x64(is_wide))
        if not for_tpu:
            stack.enter_context(pallas_tpu.force_tpu_interpret_mode(True))  # type: ignore[arg-type]
        return stack.pop_all()


def _as_private_functions(text: str) -> tuple[str, str]:
    """The name that `main` gets, and all functions under names that no other module has."""
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        prefix = "jax_" + hashlib.sha256(str(module).encode()).hexdigest()[:24]
        functions = list(module.body.operations)
        for number, function in enumerate(functions):
            old = ir.StringAttr(function.attributes["sym_name"]).value
            new = prefix if old == "main" else f"{prefix}_{number}"
            for user in functions:
                ir.SymbolTable.replace_all_symbol_uses(old, new, user)
            ir.SymbolTable.set_symbol_name(function, new)
            if function.operation.name == "func.func":
                ir.SymbolTable.set_visibility(function, "private")
        return prefix, "".join(f"{function.get_asm(use_local_scope=True)!s}\n" for function in functions)
