"""`scan` as one loop on the device. Autograd expresses its gradient as another scan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op, scan_op_dense

from torch_systolic import _C
from torch_systolic._kernels import derivatives
from torch_systolic._runtime import modes

Step = Callable[..., Sequence[Tensor | None]]


def traced(step: Step, carried: Sequence[Tensor], sequences: Sequence[Tensor], fixed: Sequence[Any]) -> list[Any]:
    """The loop as a part of the function that is being traced."""
    if not modes.is_enabled("recurrent_loops"):
        raise RuntimeError("the feature recurrent_loops is disabled, so a scan runs turn by turn")
    is_present: list[bool] = []

    def tensors_of(arguments: list[Tensor]) -> list[Tensor]:
        results = step(*arguments, *fixed)
        is_present.extend(result is not None for result in results)
        return [result for result in results if result is not None]

    tensors = iter(_C.traced_scan(list(carried), list(sequences), tensors_of))
    return [next(tensors) if present else None for present in is_present]


def autograd(step: Step, *operands: Any, **options: Any) -> Any:
    """PyTorch's own kernel drops tangents, and those terms of a second derivative that pass through what it saved."""
    if derivatives.has_tangent(operands):
        return scan_op_dense(step, *operands, **options)
    results = scan_op.py_kernels[torch.DispatchKey.Autograd](step, *operands, **options)
    message = "scan has no second derivative; use a Python loop"
    for node in {x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn is not None}:
        node.register_hook(lambda found, given: derivatives.as_last_derivative(found, (operands, given), message))
    return results


def eager(step: Step, carried: Sequence[Tensor], sequences: Sequence[Tensor], fixed: Sequence[Any]) -> Any:
    arguments = [*carried, *sequences, *fixed]
    middle, end = len(carried), len(carried) + len(sequences)
    traces = _C.GraphTraces(sequences[0].device, 1)
    try:
        traces.trace(arguments, lambda given: traced(step, given[:middle], given[middle:end], given[end:]))
    except RuntimeError:
        # A step that draws numbers or reads a value runs turn by turn, and a faulty one raises there.
        return scan_op_dense(step, carried, sequences, fixed)
    return tuple(traces.call(arguments) or ())
