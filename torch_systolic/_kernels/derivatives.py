"""Makes each derivative of the device's own ops either right or an error.

PyTorch's defaults for a custom op are neither. Forward mode takes its result for a constant, and so does the backward
pass if the op has no formula, as the ops inside our own formulas have not. So every op in the namespace `systolic` is
given to one function of this module. tests/ops/test_derivatives.py checks that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

Tensors: TypeAlias = Sequence[Any]

_library = torch.library.Library("systolic", "FRAGMENT")


def is_transformed() -> bool:
    """Whether this runs inside a transform of `torch.func`, or forward mode."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_plain_ops(grads: Tensors) -> bool:
    """Inside a backward pass: whether its results are differentiated again, or batched. A fused op allows neither."""
    is_batched = any(grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad) for grad in grads)
    return is_batched or torch.is_grad_enabled() or is_transformed()


def has_tangent(values: Any) -> bool:
    """Whether forward mode follows any tensor among the values."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor)) if is_transformed() else ()
    return any(forward_ad.unpack_dual(x, level=0).tangent is not None for x in tensors)


def refuse_forward_mode(name: str) -> NoReturn:
    raise NotImplementedError(f"{name} has no forward-mode derivative on the tpu device; use backward()")


def define(
    op: OpOverload,
    *,
    keep: Callable[[Tensors, Tensors], Sequence[Any]] = lambda _arguments, _results: (),
    backward: Callable[[Sequence[Any], Tensors, Sequence[bool]], Tensors] | None = None,
    tangents: Callable[[Sequence[Any], Tensors], Tensors] | None = None,
) -> None:
    """Gives an op derivatives as an ATen op has them, so that they also serve `torch.func`. A missing rule raises.

    The rules see arguments and results with any lists flattened, and None for a gradient or tangent that is zero.

    Args:
        op: An op without keyword-only arguments, which changes none of its inputs.
        keep: From the arguments and the results, what the other two rules need.
        backward: From what was kept, the results' gradients and which gradients are wanted, those of the leading
            arguments.
        tangents: From what was kept and the arguments' tangents, the results' tangents.
    """

    def forward(ctx: Any, run: Callable[[], list[Any]], *arguments: Any) -> tuple[Any, ...]:
        results = run()
        kept = keep(arguments, results)
        ctx.others = [None if isinstance(x, Tensor) else x for x in kept]
        tensors = [x if isinstance(x, Tensor) else None for x in kept]
        ctx.save_for_backward(*tensors)
        if tangents is not None:
            ctx.save_for_forward(*tensors)
            ctx.types = [(x.shape, x.dtype, x.device) for x in results]
        ctx.set_materialize_grads(False)
        return tuple(results)

    def kept_by(ctx: Any) -> list[Any]:
        return [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]

    @_disable_dynamo
    def vjp(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if backward is None:
            raise NotImplementedError(f"{op.name()} has no derivative; call the function that uses it instead")
        wanted = ctx.needs_input_grad[1:]
        found = iter(backward(kept_by(ctx), grads, wanted) if any(grad is not None for grad in grads) else ())
        return None, *(grad if is_wanted else None for is_wanted, grad in ((one, next(found, None)) for one in wanted))

    def jvp(ctx: Any, _: None, *given: Any) -> tuple[Any, ...]:
        if tangents is None:
            refuse_forward_mode(op.name())
        # Autograd has turned forward mode off, but an outer `jvp` must follow the rule. This one must not.
        # https://github.com/pytorch/pytorch/issues/197867
        with forward_ad._set_fwd_grad_enabled(True):
            kept = [forward_ad.unpack_dual(x, level=0).primal if isinstance(x, Tensor) else x for x in kept_by(ctx)]
            found = zip(tangents(kept, given), ctx.types, strict=True)
            return tuple(_zero_tangent(*type_) if tangent is None else tangent for tangent, type_ in found)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(vjp), "jvp": staticmethod(jvp)}
    function: Any = type(op.name().replace("::", "_"), (_SingleLevelFunction,), methods)

    @_disable_dynamo
    def kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        layouts, modes = [], (torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled())

        def run() -> list[Any]:
            # A Function turns both modes off, but outer transforms differentiate the op too.
            with (
                torch.set_grad_enabled(modes[0]),
                forward_ad._set_fwd_grad_enabled(modes[1]),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                results, layout = tree_flatten(op.redispatch(keys & torch._C._after_autograd_keyset, *arguments))
            layouts.append(layout)
            return results

        with enable_single_level_autograd_function():
            return tree_unflatten(function.apply(run, *tree_leaves(arguments)), layouts[0])

    # `custom_op` has taken the key for all devices.
    is_taken = op.has_kernel_for_dispatch_key(torch.DispatchKey.Autograd)
    _library.impl(op, kernel, "AutogradPrivateUse1" if is_taken else "Autograd", with_keyset=True)


def _zero_tangent(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Forward mode takes None only for an integer result."""
    return torch.zeros(shape, dtype=dtype, device=device) if dtype.is_floating_point or dtype.is_complex else None


def guard_forward_mode(op: OpOverload, library: torch.library.Library) -> None:
    """For a `custom_op` whose gradient is registered elsewhere. The guard lasts as long as the library."""
    usual: Any = torch.library.get_kernel(op, "AutogradPrivateUse1")

    @_disable_dynamo
    def kernel(keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
        if has_tangent(arguments):
            refuse_forward_mode(op.name())
        return usual.call_boxed(keys, *arguments, **options)

    library.impl(op, kernel, "AutogradPrivateUse1", with_keyset=True)


class _LastDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.message = message
        return tuple(x.clone() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(ctx.message)


def as_last_derivative(gradients: Any, sources: Any, message: str) -> Any:
    """Equal gradients that raise if they are differentiated.

    PyTorch's `once_differentiable` ties its error to none of the gradients' sources, so `torch.autograd.grad` never
    comes to it, and leaves the term out.
    """
    leaves, layout = tree_flatten(gradients)
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    tracked = [x for x in tree_leaves(sources) if isinstance(x, Tensor) and x.requires_grad]
    if not (torch.is_grad_enabled() and tracked):
        return gradients
    tied = iter(_LastDerivative.apply(message, len(tensors), *tensors, *tracked))
    return tree_unflatten([next(tied) if isinstance(x, Tensor) else x for x in leaves], layout)
