"""One process group: it takes each of c10d's calls, and sends CPU tensors to Gloo and the rest to its transport."""

import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo

from torch_systolic import _C
from torch_systolic.distributed._calls import Calls
from torch_systolic.distributed._host import awaitable
from torch_systolic.distributed._transport import Message, Transport, is_debugging, types_of

_WITHOUT_TENSORS = ("barrier", "start_coalescing", "end_coalescing", "set_timeout", "shutdown")
_MESSAGES = ("send", "recv", "recv_anysource")
# The argument that has the same types on every rank, where there is one.
_UNIFORM_ARGUMENT = {
    **dict.fromkeys(("broadcast", "allreduce", "allreduce_coalesced", "reduce", "scatter", "allgather"), 0),
    **dict.fromkeys(("gather", "all_gather_single", "reduce_scatter", "reduce_scatter_single"), 1),
}
_PUBLIC_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}

groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, Group]" = weakref.WeakKeyDictionary()


class _Batch(NamedTuple):
    messages: list[Message]
    works: list[dist.Work]


def _tensors_in(arguments: Sequence[Any]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _tensors_in(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


def _as_real(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_as_real(item) for item in argument]
    return torch.view_as_real(argument) if isinstance(argument, torch.Tensor) and argument.is_complex() else argument


def _joined(works: Sequence[dist.Work]) -> dist.Work:
    if len(works) <= 1:
        return works[0] if works else _C.queued_work([])

    def finish(timeout: timedelta) -> None:
        for work in works:
            work.wait(timeout)

    return _C.host_work(works[-1], finish)


class Group:
    def __init__(self, transport: Transport, positions: Sequence[Sequence[int]]) -> None:
        """`positions` are the devices' places in the slice, by rank. Each is empty where the plugin gives none."""
        self.transport = transport
        self.positions = positions
        self._peers = transport.peers
        self._calls = Calls(transport)
        self._batch: _Batch | None = None
        self._is_shut_down = False

    @_disable_dynamo
    def serve(self, method: str, *arguments: Any) -> Any:
        """What csrc/torch/python/process_group.cc calls, possibly from beneath a compiled function."""
        if self._is_shut_down and method != "shutdown":
            raise dist.DistBackendError(f"{self._peers.name} has been destroyed, so it cannot run {method}")
        if method in _WITHOUT_TENSORS:
            return getattr(self, method)(*arguments)
        devices = {tensor.device for tensor in _tensors_in(arguments)}
        if len(devices) > 1:
            raise ValueError(f"{method} got tensors on {' and '.join(sorted(map(str, devices)))}; move them to one")
        if self._peers.gloo is not None and devices == {torch.device("cpu")}:
            work = self._pass_to_gloo(method, arguments)
        elif method in _MESSAGES:
            work = self._post(method, *_as_real(list(arguments)))
        else:
            getattr(self._calls, method)(*_as_real(list(arguments)))
            work = _C.queued_work(list(_tensors_in(arguments[:1])))
        if self._batch is not None:
            self._batch.works.append(work)
        return work

    def barrier(self, options: Any) -> dist.Work:
        if _C.is_started():
            torch.accelerator.synchronize()
        usual = self._peers.timeout
        if options.timeout > timedelta(0):
            self._peers.timeout = options.timeout
        try:
            self._peers.agree("barrier")
        finally:
            self._peers.timeout = usual
        return _C.queued_work([])

    def start_coalescing(self) -> None:
        self._batch = _Batch([], [])

    def end_coalescing(self) -> dist.Work:
        batch, self._batch = self._batch, None
        if batch is None:
            raise RuntimeError("the process group was asked to end a batch of calls that it had not started")
        return _joined(batch.works + self._deliver(batch.messages))

    def set_timeout(self, timeout: timedelta) -> None:
        self._peers.timeout = timeout
        if self._peers.gloo is not None:
            self._peers.gloo.set_timeout(timeout)

    def shutdown(self) -> None:
        self._is_shut_down = True
        self._peers.gloo = None

    def _pass_to_gloo(self, method: str, arguments: Sequence[Any]) -> dist.Work:
        what = _PUBLIC_NAMES.get(method, method)
        if is_debugging() and method not in _MESSAGES:
            uniform = [arguments[_UNIFORM_ARGUMENT[method]]] if method in _UNIFORM_ARGUMENT else []
            self._peers.agree(what, f"on the CPU {types_of(list(_tensors_in(uniform)))}")
        return awaitable(self._peers, what, getattr(self._peers.gloo, method)(*arguments))

    def _post(self, method: str, tensors: list[torch.Tensor], *peer_and_tag: int) -> dist.Work:
        rank, size = self._peers.rank, self._peers.size
        peer = None if method == "recv_anysource" else peer_and_tag[0]
        if peer is not None and not 0 <= peer < size:
            raise ValueError(f"{method} names rank {peer}, but the group has ranks 0 to {size - 1}")
        source, target = (rank, peer_and_tag[0]) if method == "send" else (peer, rank)
        messages = [Message(tensor, source, target, peer_and_tag[-1]) for tensor in tensors]
        if peer == rank:
            raise ValueError(f"{method} names this very rank, {self._peers.global_ranks[rank]}; use copy_() instead")
        if self._batch is None:
            return _joined(self._deliver(messages))
        self._batch.messages.extend(messages)
        return _C.queued_work([])

    def _deliver(self, messages: Sequence[Message]) -> list[dist.Work]:
        return self.transport.deliver(messages) if messages else []
