"""Where collectives fuse with the work around them: in `spmd_safe` code and in compiled graphs."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, overload

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch._compile import _disable_dynamo
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from torch_systolic._host import environment
from torch_systolic.distributed._device import DeviceTransport
from torch_systolic.distributed._group import groups
from torch_systolic.distributed._peers import digest

P = ParamSpec("P")
R = TypeVar("R")
Runner = Callable[[list[Any]], Any]


def _fusing_transport(group: dist.ProcessGroup | None) -> DeviceTransport | None:
    found = groups.get(group) if isinstance(group, dist.ProcessGroup) else None
    if found is None or not environment.flag("TORCH_TPU_FUSE_COLLECTIVES", default=True):
        return None
    return found.transport if isinstance(found.transport, DeviceTransport) and found.transport.can_fuse() else None


class _SpmdSafe:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        # A compiled graph fuses its collectives anyway.
        if not torch.compiler.is_compiling():
            self._begin()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._entered:
            self._end(kind, error, trace)

    @_disable_dynamo
    def _begin(self) -> None:
        transport = _fusing_transport(dist.group.WORLD if self._group is None else self._group)
        region = transport.fused("spmd_safe") if transport else contextlib.nullcontext()
        region.__enter__()
        self._entered.append(region)

    @_disable_dynamo
    def _end(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def fused(*args: P.args, **kwargs: P.kwargs) -> R:
            with _SpmdSafe(self._group):
                return function(*args, **kwargs)

        return fused


@overload
def spmd_safe(function: Callable[P, R], /, *, group: dist.ProcessGroup | None = None) -> Callable[P, R]: ...
@overload
def spmd_safe(*, group: dist.ProcessGroup | None = None) -> _SpmdSafe: ...
def spmd_safe(function: Callable[..., Any] | None = None, /, *, group: dist.ProcessGroup | None = None) -> Any:
    """Promises that every rank of `group`, or of the world, runs a function or a `with` block alike.

    Its collectives then become part of the step's program, where XLA can overlap them with computation. Ranks that
    turn out to differ all raise. A subgroup's block fuses nothing, since every device must launch such a program.
    """
    if function is not None and not callable(function):
        raise TypeError(f"spmd_safe takes a function but got {function!r}; pass a process group as group=")
    return _SpmdSafe(group) if function is None else _SpmdSafe(group)(function)


class GraphWithCollectives:
    """Runs a compiled graph as one program on all ranks, where its groups can do that.

    The graph can hold this rank's own offsets as numbers, which a trace would write into the program. So the ranks
    compare their nodes once. Those that differ are recorded at each call, which makes their numbers inputs.
    """

    def __init__(
        self, graph: Graph, collectives: Iterable[Node], tracing_all_but: Callable[[Collection[Node]], Runner]
    ) -> None:
        self._boxed_call = True
        self._calls = [node for node in graph.nodes if node.op == "call_function"]
        self._group_names = {_group_name(node) for node in collectives}
        self._tracing_all_but = tracing_all_but
        self._alone = tracing_all_but(())
        self._together: Runner | None = None

    def __call__(self, arguments: list[Any]) -> Any:
        transport = _fusing_transport(self._scope())
        if transport is None:
            return self._alone(arguments)
        with transport.fused("a compiled graph"):
            if self._together is None:
                differs = transport.peers.differences("a compiled graph", list(map(_numbers_of, self._calls)))
                self._together = self._tracing_all_but(set(itertools.compress(self._calls, differs)))
            return self._together(arguments)

    def _scope(self) -> dist.ProcessGroup | None:
        """The graph's group that holds all its others, or else the world."""
        if not all(isinstance(name, str) for name in self._group_names):
            return dist.group.WORLD
        used = [_resolve_process_group(name) for name in sorted(self._group_names)]
        ranks = [set(dist.get_process_group_ranks(group)) for group in used]
        everyone = set().union(*ranks)
        return next((group for group, own in zip(used, ranks, strict=True) if own == everyone), dist.group.WORLD)


def _numbers_of(node: Node) -> int:
    return digest(
        repr([leaf for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, int | float | complex)])
    )


def _group_name(node: Node) -> Any:
    assert isinstance(node.target, torch._ops.OpOverload)
    position = [argument.name for argument in node.target._schema.arguments].index("group_name")
    return node.args[position] if position < len(node.args) else node.kwargs["group_name"]
