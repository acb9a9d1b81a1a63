"""A stretch of a graph that is lowered once for given sizes, after which a call of it records a single node."""

import logging
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Node

from torch_systolic import _C
from torch_systolic._compile import checkpointing, control, origins, placement
from torch_systolic._compile.routine import Op, Routine, Step, Values, is_subgraph, step_for
from torch_systolic._kernels import derivatives
from torch_systolic._runtime.origins import are_lines_requested

_log = logging.getLogger("torch_systolic.compile")


def arrange(nodes: list[Node], device: torch.device, untraceable: Collection[Node] = ()) -> Iterator[Step]:
    """Steps that do what the nodes do. A node that cannot be traced is an ordinary op between two segments."""
    for stretch in placement.stretches(nodes, device, untraceable):
        if stretch.is_traced:
            yield Segment(stretch.nodes, device)
        else:
            yield from (step_for(node, checkpointing.SUBSTITUTES) for node in stretch.nodes)


class _UntraceableError(Exception):
    def __init__(self, nodes: Collection[Node], reason: object) -> None:
        super().__init__(str(reason))
        self.nodes = nodes


class _TracedOp(Op):
    def run(self, values: Values) -> None:
        try:
            with origins.of(self.node):
                super().run(values)
        except Exception as error:  # noqa: BLE001  (the op raises it again when it runs by itself)
            raise _UntraceableError([self.node], error) from None


class Segment:
    def __init__(self, nodes: list[Node], device: torch.device) -> None:
        members = set(nodes)
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        self.inputs = [source for source in sources if source not in members and not is_subgraph(source)]
        self.outputs = [node for node in nodes if not members.issuperset(node.users)]
        self._nodes = nodes
        self._device = device
        # Without and with the ops' lines. Both give the same program.
        self._traces = _C.GraphTraces(device, len(nodes)), _C.GraphTraces(device, len(nodes))
        # Takes over once some node has turned out to be untraceable.
        self._pieces: Routine | None = None

    def run(self, values: Values) -> None:
        values.update(zip(self.outputs, self._call([values[node] for node in self.inputs]), strict=True))

    def _call(self, arguments: list[Any]) -> list[Any]:
        is_fused = _C.eager_mode() == torch.tpu.EagerMode.DEFER_AND_FUSE.value  # type: ignore[attr-defined]
        # A trace knows nothing of forward mode's tangents, but each op does.
        if not is_fused or derivatives.has_tangent(arguments):
            ops = (step_for(node, checkpointing.SUBSTITUTES) for node in self._nodes)
            return Routine(self.inputs, ops, self.outputs)(arguments)
        traces = self._traces[are_lines_requested()]
        while self._pieces is None:
            results = traces.call(arguments)
            if results is not None:
                return results
            try:
                self._trace(traces, arguments)
            except _UntraceableError as error:
                self._split_at(error.nodes, error)
        return self._pieces(arguments)

    def _trace(self, traces: _C.GraphTraces, arguments: list[Any]) -> None:
        routine = Routine(self.inputs, (_TracedOp(node, control.WHILE_TRACING) for node in self._nodes), self.outputs)
        try:
            # The graph has autocast's conversions in it already.
            with torch.no_grad(), torch._C._DisableAutocast():
                misplaced = traces.trace(arguments, routine)
        except RuntimeError as error:
            raise _UntraceableError(self._nodes, error) from None
        if misplaced:
            raise _UntraceableError([self.outputs[index] for index in misplaced], "it views an input that has gaps")

    def _split_at(self, failed: Collection[Node], reason: Exception) -> None:
        """If the failure was the user's, the op raises it again when it runs by itself."""
        _log.info("%s is recorded at every call: %s", next(iter(failed)).format_node(), reason)
        untraceable = set(failed)
        for node in failed:
            *views, base = placement.with_viewed(node)
            if views:
                # Views of an input can all be taken ahead of the segment.
                untraceable.update(views)
            else:
                # Every layer would fail in the same way, each at the price of another trace.
                untraceable.update(other for other in self._nodes if other.target is base.target)
        self._pieces = Routine(self.inputs, arrange(self._nodes, self._device, untraceable), self.outputs)
