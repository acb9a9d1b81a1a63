"""Collectives through the hosts' memory, for where the devices cannot run them."""

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo

from torch_systolic import _C
from torch_systolic.distributed._peers import Peers, digest
from torch_systolic.distributed._transport import Exchange, Kind, Message, Transport, types_of

# Below the tags that Peers takes.
_TAG_COUNT = 2**30


def awaitable(peers: Peers, what: str, transfer: dist.Work, then: Callable[[], object] | None = None) -> dist.Work:
    """Gloo's `transfer`, with errors that name the call, and something to do once it has ended."""

    @_disable_dynamo
    def finish(timeout: timedelta) -> None:
        with peers.naming(what):
            transfer.wait(timeout)
        if then is not None:
            then()

    return _C.host_work(transfer, finish)


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    """Gloo knows few dtypes, and needs none to move data."""
    return x.view(-1).view(torch.uint8)


def _copy_on_host(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)


class HostTransport(Transport):
    def __init__(
        self, peers: Peers, on_arrival: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    ) -> None:
        """A message is written into its tensor inside the block that `on_arrival` gives."""
        super().__init__(peers)
        self._on_arrival = on_arrival

    def exchange(self, how: Exchange, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        copies = [_copy_on_host(x) for x in tensors]
        # Not only when debugging: Gloo ends the process over tensors whose sizes differ.
        self.peers.agree(how.what, f"of {types_of(tensors)}")
        with self.peers.naming(how.what):
            results = [self._exchange(how, x) for x in copies]
        return [result.to(x.device) for result, x in zip(results, tensors, strict=True)]

    def deliver(self, messages: Sequence[Message]) -> list[dist.Work]:
        return [self._start(message) for message in messages]

    def _exchange(self, how: Exchange, x: torch.Tensor) -> torch.Tensor:
        gloo, size = self.peers.gloo, self.peers.size
        assert gloo is not None
        if x.numel() == 0:
            return self._mirrored(how, x)
        if how.kind == Kind.BROADCAST:
            gloo.broadcast(_bytes_of(x), how.root).wait()
            return x
        if how.kind == Kind.ALL_GATHER:
            whole = x.new_empty(size * len(x), *x.shape[1:])
            gloo.allgather(list(_bytes_of(whole).chunk(size)), _bytes_of(x)).wait()
            return whole
        if how.kind == Kind.ALL_TO_ALL:
            received = torch.empty_like(x)
            gloo.all_to_all_single(_bytes_of(received), _bytes_of(x), [], []).wait()
            return received
        wide = x.to(torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.int64)
        gloo.allreduce(wide, getattr(dist.ReduceOp, how.combiner.name)).wait()
        return (wide if how.kind == Kind.ALL_REDUCE else wide.chunk(size)[self.peers.rank]).to(x.dtype)

    def _start(self, message: Message) -> dist.Work:
        peers, tensor = self.peers, message.tensor
        assert peers.gloo is not None
        # A message of another size then never arrives, where it would have ended the process.
        tag = digest(f"{message.tag} {tensor.nbytes}") % _TAG_COUNT
        if message.source == peers.rank:
            sending = peers.gloo.send([_bytes_of(_copy_on_host(tensor))], message.target, tag)
            return awaitable(peers, f"send of {types_of([tensor])}", sending)
        received = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if message.source is None:
            receiving = peers.gloo.recv_anysource([_bytes_of(received)], tag)
        else:
            receiving = peers.gloo.recv([_bytes_of(received)], message.source, tag)

        def arrive() -> None:
            with self._on_arrival():
                tensor.copy_(received)

        return awaitable(peers, f"recv of {types_of([tensor])}", receiving, arrive)
