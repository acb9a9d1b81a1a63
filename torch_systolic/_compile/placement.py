"""Decides which nodes of a graph can be traced once for all calls, and in what order the others run."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from torch_systolic import _C
from torch_systolic._compile import checkpointing
from torch_systolic._compile.routine import attribute, is_subgraph
from torch_systolic._runtime import modes

aten = torch.ops.aten

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
# A stand-in has its argument's values, but not its storage or its place there.
_ADDRESS_STORAGE = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.sym_storage_offset)
_CHANGE_STORAGE = (aten.set_, aten.resize_, aten.as_strided_)


class Stretch(NamedTuple):
    nodes: list[Node]
    is_traced: bool


def device_of(module: GraphModule) -> torch.device | None:
    """The first tpu device that the graph uses."""
    return next((x.device for x in _tensors(module.graph.nodes) if x.device.type == "tpu"), None)


def is_collective(node: Node) -> bool:
    arguments = node.target._schema.arguments if isinstance(node.target, OpOverload) else []
    return any(argument.name == "group_name" for argument in arguments)


def stretches(nodes: list[Node], device: torch.device, untraceable: Collection[Node] = ()) -> list[Stretch]:
    """Splits the nodes into as few traced stretches as moving the host's work to the two ends allows."""
    members = set(nodes)
    inputs = {source for node in nodes for source in node.all_input_nodes} - members
    rules = _Rules(device, inputs)
    factors = _factors(nodes, lambda node: node not in untraceable and rules.can_trace(node))
    first: list[Node] = []
    middle: list[tuple[Node, bool]] = []
    last: list[Node] = []
    ready = set(inputs)
    has_mutated = False
    for node in nodes:
        if _is_item(node) and node.args[0] in members:
            continue
        is_traced = node not in untraceable and (node in factors or rules.can_trace(node))
        on_host = node not in factors and all(tensor.is_cpu for tensor in _tensors([node, *node.all_input_nodes]))
        can_move = not has_mutated and _is_pure(node) and (on_host or not _draws(node))
        if can_move and (on_host or not is_traced) and ready.issuperset(node.all_input_nodes):
            first += _with_items(node)
            ready.update(_with_items(node))
        elif on_host and node.target is aten.copy_.default and all(user.op == "output" for user in node.users):
            last.append(node)
        else:
            middle += [(one, is_traced) for one in _with_items(node)]
            has_mutated |= not _is_pure(node)
    ordered = [*((node, False) for node in first), *middle, *((node, False) for node in last)]
    groups = itertools.groupby(ordered, key=operator.itemgetter(1))
    return [Stretch([node for node, _ in group], is_traced) for is_traced, group in groups]


def _factors(nodes: list[Node], can_trace: Callable[[Node], bool]) -> set[Node]:
    """Arithmetic on lists of host scalars that only the device reads, which a trace can therefore do there.

    An optimizer derives its bias corrections so from each parameter's step count, and on the host that would cost more
    than all the rest of its step.
    """
    factors: set[Node] = set()
    if not modes.is_enabled("device_corrections"):
        return factors
    readers: set[Node] = set()
    for node in filter(_is_foreach, reversed(nodes)):
        values = _values([node, *node.all_input_nodes])
        if not all(_is_host_scalar(value) and value.dtype == torch.float32 for value in values):
            if can_trace(node):
                readers.add(node)
        elif all(_is_item(item) and readers.issuperset(item.users) for item in node.users):
            factors.add(node)
            readers.add(node)
    return factors


def with_viewed(node: Node) -> list[Node]:
    """The node, what it is a view of, what that is a view of, and so on."""
    chain = [node]
    while True:
        target = chain[-1].target
        if not (_is_item(chain[-1]) or (isinstance(target, OpOverload) and target.is_view)):
            return chain
        chain.append(chain[-1].all_input_nodes[0])


class _Rules:
    def __init__(self, device: torch.device, inputs: Iterable[Node]) -> None:
        self._device = device
        # A trace is made for given sizes, and so may fix whatever follows from them. Any other integer or float may
        # differ at every call, and the op that uses it is recorded afresh, with the number as an input of the program.
        sizes = [size for tensor in _tensors(inputs) for size in tensor.shape]
        self._fixed = free_symbols(sizes) - free_unbacked_symbols(sizes)

    def can_trace(self, node: Node) -> bool:
        operands = _values(source for source in node.all_input_nodes if not is_subgraph(source))
        results = _values([node])
        from_host = any(isinstance(value, torch.Tensor) and value.is_cpu for value in operands)
        return (
            self._is_known(node)
            and all(self._can_hold(value) or _is_host_scalar(value) for value in operands)
            and all(self._can_hold(value) for value in results)
            and (not from_host or _is_pure(node))
        )

    def _is_known(self, node: Node) -> bool:
        """An op from another library may do anything at each call, so it is called each time."""
        target = node.target
        if target is _C.behind_barrier or target in checkpointing.SUBSTITUTES:
            return True
        if isinstance(target, HigherOrderOperator):
            bodies = [attribute(source).graph for source in node.all_input_nodes if is_subgraph(source)]
            inner = (one for body in bodies for one in body.nodes if one.op == "call_function")
            constants = (one for body in bodies for one in body.find_nodes(op="get_attr") if not is_subgraph(one))
            return bool(bodies) and not any(constants) and all(_is_item(one) or self.can_trace(one) for one in inner)
        if not isinstance(target, OpOverload):
            return True
        if target.overloadpacket in _ADDRESS_STORAGE:
            return with_viewed(node.all_input_nodes[0])[-1].op == "call_function"
        return (
            _only_records(target)
            and target.overloadpacket not in _CHANGE_STORAGE
            and torch.Tag.data_dependent_output not in target.tags
        )

    def _can_hold(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            # PyTorch describes attention's seed, which is on the device, as a meta tensor.
            return (value.device == self._device or value.is_meta) and free_symbols(value.shape) <= self._fixed
        return value is None or (isinstance(value, _NUMBERS) and free_symbols(value) <= self._fixed)


def _values(nodes: Iterable[Node]) -> list[Any]:
    """What tracing found the nodes to hold."""
    values: list[Any] = []
    for node in nodes:
        value = attribute(node) if node.op == "get_attr" else node.meta.get("val")
        values += tree_leaves(value) if isinstance(value, list | tuple) else [value]
    return values


def _tensors(nodes: Iterable[Node]) -> Iterator[torch.Tensor]:
    return (value for value in _values(nodes) if isinstance(value, torch.Tensor))


def _is_host_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dim() == 0


def _is_foreach(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.name().startswith("aten::_foreach_") and _is_pure(node)


def _is_item(node: Node) -> bool:
    return node.target is operator.getitem


def _with_items(node: Node) -> list[Node]:
    """An op's several results are taken apart where they are made, so that only tensors cross between stretches."""
    return [node, *(item for user in node.users if _is_item(user) for item in _with_items(user))]


def _only_records(op: OpOverload) -> bool:
    """PyTorch's ops and ours. The last two are those of flex and varlen attention."""
    return op.namespace in ("aten", "prims", "systolic", "flex_lib", "torch_attn")


def _is_pure(node: Node) -> bool:
    target = node.target
    if isinstance(target, OpOverload):
        return _only_records(target) and not target._schema.is_mutable
    return not isinstance(target, HigherOrderOperator) or target in checkpointing.SUBSTITUTES or _is_control(target)


def _is_control(target: Any) -> bool:
    return target.name() in ("cond", "while_loop", "scan", "flex_attention", "flex_attention_backward")


def _draws(node: Node) -> bool:
    target = node.target
    if isinstance(target, OpOverload):
        return torch.Tag.nondeterministic_seeded in target.tags
    return isinstance(target, HigherOrderOperator)
