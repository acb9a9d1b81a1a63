"""Adapts the graphs that PyTorch makes of `flex_attention`'s `score_mod` and `mask_mod` to run on whole tiles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg

# These take a tensor wherever they take a number by position.
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "truediv", "pow", "iadd", "isub", "imul", "itruediv"),
    *("lt", "le", "gt", "ge", "eq", "ne", "where", "masked_fill"),
}


def without_host_floats(function: Any, buffers: Sequence[Any], query: Tensor) -> tuple[Any, tuple[Any, ...]]:
    """An equal function and its buffers, in which a captured float is a buffer on the device.

    Once a float has changed, Dynamo passes it as a tensor on the CPU, whose `item()` the function calls. Python's
    arithmetic on it is done here instead, and each result becomes an input of the program, so that a new value compiles
    nothing. For an op that takes only numbers, it becomes a constant.
    """
    if not (isinstance(function, GraphModule) and buffers and any(map(_is_item, function.graph.nodes))):
        return function, tuple(buffers)
    placeholders = function.graph.find_nodes(op="placeholder")
    given = dict(zip(placeholders[-len(buffers) :], buffers, strict=True))
    numbers = {node: value for node, value in given.items() if not isinstance(value, Tensor)}
    graph, added = Graph(), []
    copies: dict[Node, Node] = {}
    one = torch.ones((), dtype=torch.promote_types(query.dtype, torch.float32), device=query.device)

    def operand(source: Node, user: Node) -> Any:
        if source in copies:
            return copies[source]
        number = numbers[source]
        if isinstance(number, float | torch.SymFloat) and _takes_tensors(user):
            added.append(one * number)  # type: ignore[operator]
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                return graph.placeholder(f"captured_float_{len(added)}")
        return number.node.pytype(number) if isinstance(number, torch.types.py_sym_types) else number

    for node in function.graph.nodes:
        sources = node.all_input_nodes
        if _is_item(node) and _is_host_float(given.get(sources[0])):
            numbers[node] = given[sources[0]].item()
        elif _is_pythons(node) and all(source in numbers for source in sources):
            numbers[node] = node.target(*map_arg(node.args, numbers.__getitem__))
        else:
            copies[node] = graph.node_copy(node, lambda source, user=node: operand(source, user))  # type: ignore[misc]
    return GraphModule(function, graph), (*buffers, *added)


def _is_item(node: Node) -> bool:
    return node.op == "call_method" and node.target == "item"


def _is_host_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dim() == 0 and value.dtype == torch.float64


def _name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_pythons(node: Node) -> bool:
    """Whether the op gives a number when it is given numbers."""
    is_builtin = getattr(node.target, "__module__", None) in ("_operator", "builtins", "math")
    return node.op == "call_function" and (is_builtin or "sym_" in _name_of(node))


def _takes_tensors(node: Node) -> bool:
    if _name_of(node) in ("clamp", "clip"):
        # Both bounds must be tensors if one is.
        return all(bound is None or isinstance(bound, Node) for bound in (*node.args, *node.kwargs.values()))
    return _name_of(node) in _ARITHMETIC and not node.kwargs


class _SumOverScores(torch.autograd.Function):
    """Sums over the dimension of each `vmap` that the tensor varies in."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(_: Any, axes: tuple[int], x: Tensor) -> tuple[Tensor, None]:
        return _SumOverScores.apply(x.sum(axes[0])), None


def _summed(x: Tensor) -> Tensor:
    total: Tensor = _SumOverScores.apply(x.to(torch.promote_types(x.dtype, torch.float32)))
    return total.to(x.dtype)


class ScoreGradients(Interpreter):
    """Runs the gradient of `score_mod` under `vmap`. Gives that of the score, then each buffer's over all scores.

    Where a buffer is indexed by position, PyTorch's `zeros_and_scatter` sums its gradient over the scores. Any other
    use, as of a learned temperature, leaves a term for each score. Those are summed before they meet such a sum.
    """

    def __init__(self, joint: GraphModule) -> None:
        super().__init__(joint)
        # It takes the score, its four positions, the new score's gradient and the buffers.
        self._terms: set[Node] = {joint.graph.find_nodes(op="placeholder")[5]}
        self._sums: set[Node] = set()

    def run_node(self, node: Node) -> Any:
        sources = node.all_input_nodes
        if node.op == "output":
            results: Any = node.args[0]
            of_score, _, _, _, _, *of_buffers = results
            return [self.env.get(of_score), *(None if one is None else self._sum(one) for one in of_buffers)]
        if _name_of(node).startswith("zeros_and_scatter"):
            self._sums.add(node)
        elif not self._sums.isdisjoint(sources):
            self._sums.add(node)
            return node.target(*map_arg(node.args, self._sum), **map_arg(node.kwargs, self._sum))  # type: ignore[operator]
        elif not self._terms.isdisjoint(sources):
            self._terms.add(node)
        return super().run_node(node)

    def _sum(self, node: Any) -> Any:
        return _summed(self.env[node]) if node in self._terms else self.env[node]
