"""How the higher-order ops of a graph are run while it is being traced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torch_systolic import _C
from torch_systolic._compile import checkpointing
from torch_systolic._compile.routine import Function, GraphRunner, Op
from torch_systolic._kernels import flex, scan


def inlined(module: GraphModule) -> GraphRunner:
    """The graph as a part of the function that is being traced."""
    return GraphRunner(module, lambda nodes: (Op(node, WHILE_TRACING) for node in nodes))


def _cond(predicate: Any, if_true: GraphModule, if_false: GraphModule, operands: Sequence[Any]) -> Any:
    if not isinstance(predicate, torch.Tensor):
        return inlined(if_true if predicate else if_false)(list(operands))
    # A gradient that nobody needs is None in both branches.
    present: list[list[bool]] = []

    def tensors_of(branch: GraphModule) -> list[torch.Tensor]:
        results = inlined(branch)(list(operands))
        present.append([result is not None for result in results])
        return [result for result in results if result is not None]

    tensors = iter(_C.traced_cond(predicate, lambda _: tensors_of(if_true), lambda _: tensors_of(if_false)))
    if present[0] != present[1]:
        raise RuntimeError("one branch of torch.cond gives None where the other gives a tensor")
    return [next(tensors) if is_present else None for is_present in present[0]]


def _while_loop(condition: GraphModule, body: GraphModule, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    if not all(isinstance(value, torch.Tensor) for value in carried):
        raise RuntimeError("a loop on the device can carry only tensors")

    # The condition's verdict is carried too, which leaves the loop one body whose checks must be collected.
    def with_verdict(state: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        (verdict,) = torch.utils._pytree.tree_leaves(inlined(condition)([*state, *fixed]))
        return [verdict, *state]

    return _C.traced_while(with_verdict(carried), lambda now: with_verdict(inlined(body)([*now[1:], *fixed])))[1:]


def _scan(step: GraphModule, carried: Sequence[Any], sequences: Sequence[Any], fixed: Sequence[Any]) -> Any:
    return scan.traced(lambda *arguments: inlined(step)(list(arguments)), carried, sequences, fixed)


WHILE_TRACING: dict[Any, Function] = {
    **checkpointing.SUBSTITUTES,
    **flex.SUBSTITUTES,
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
    torch.ops.higher_order.scan: _scan,
}
