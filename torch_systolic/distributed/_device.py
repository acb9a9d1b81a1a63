"""Collectives as StableHLO, which is how chips run them.

Ranks must launch the very same program, though each cuts its pending work where its own host reads. So a collective is
a program of its own, except in a fused region: all ranks start that with nothing pending, run the same code, compare
each program before they launch it, and leave nothing pending behind.

A program names every device of the slice, and waits until each has launched it. So what only some ranks do goes through
the hosts: sends, and a subgroup's collectives outside a region that all ranks run.
"""

import contextlib
import functools
import json
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo

from torch_systolic import _C
from torch_systolic._host import availability
from torch_systolic.distributed._host import HostTransport
from torch_systolic.distributed._layout import Devices, layout_of
from torch_systolic.distributed._peers import Peers
from torch_systolic.distributed._transport import Exchange, Kind, Message, Transport, is_debugging, types_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DIFFERENT_PROGRAMS = (
    "Collectives are fused here, so every rank must run the same ops on the same shapes, and read and keep the same "
    "tensors. Move what only some ranks do out of spmd_safe, or set TORCH_TPU_FUSE_COLLECTIVES=0. "
    "TORCH_TPU_DUMP=DIR saves the programs"
)


class FusedRegion(NamedTuple):
    # The group whose ranks all run it.
    scope: "DeviceTransport"
    rendezvous: _C.Rendezvous
    fewest_shards: int


class _ThisThread(threading.local):
    region: FusedRegion | None = None


_this_thread = _ThisThread()
_transports: "weakref.WeakSet[DeviceTransport]" = weakref.WeakSet()
_transports_lock = threading.Lock()


@contextlib.contextmanager
def _switched_to(region: FusedRegion | None, device: torch.device) -> Iterator[None]:
    """Launches what is pending on the way out, but leaves that to the caller on the way in."""

    def switch(to: FusedRegion | None) -> None:
        _this_thread.region = to
        _C.set_rendezvous(to.rendezvous if to else None, to.fewest_shards if to else 0)

    outer = _this_thread.region
    switch(region)
    try:
        yield
    except Exception:
        # If all ranks have raised, this saves their tensors. If not, the others learn of it now.
        with contextlib.suppress(RuntimeError):
            _C.launch_pending(device)
        raise
    else:
        _C.launch_pending(device)
    finally:
        switch(outer)


@functools.cache
def _warn_of_hosts() -> None:
    warnings.warn(
        "a subgroup's collective goes through the hosts, which is slow. It runs on the chips inside a "
        "torch.tpu.distributed.spmd_safe block that all ranks enter",
        stacklevel=1,
    )


class DeviceTransport(Transport):
    def __init__(self, peers: Peers, device: torch.device, members: Devices, world: Devices) -> None:
        """`members` are the group's devices, by rank. Their number divides that of the `world`'s."""
        super().__init__(peers)
        self.device = device
        self.members = members
        self._world = world
        self._is_whole = len(members) == len(world)
        self._hosts = HostTransport(peers, self.unfused)
        self._agreed: set[tuple[str, str]] = set()
        self._tilings: weakref.WeakKeyDictionary[DeviceTransport, tuple[Devices, ...]] = weakref.WeakKeyDictionary()
        with _transports_lock:
            _transports.add(self)

    def exchange(self, how: Exchange, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self._check_device(tensors)
        region = _this_thread.region
        if not (self._is_whole or (region is not None and region.scope._tiling_by(self))):
            if availability.runs_on_chips():
                _warn_of_hosts()
            with self.unfused():
                return self._hosts.exchange(how, tensors)
        detail = f"of {types_of(tensors)}"
        if how.kind != Kind.BROADCAST:
            return self._run(how, detail, tensors)
        # TPUs have no broadcast. A sum of the root's bits and the others' zeros changes no value.
        is_root = int(how.root == self.peers.rank)
        sums = self._run(
            how._replace(kind=Kind.ALL_REDUCE), detail, [x.view(_INTEGERS[x.itemsize]) * is_root for x in tensors]
        )
        return [bits.view(x.dtype) for bits, x in zip(sums, tensors, strict=True)]

    def deliver(self, messages: Sequence[Message]) -> list[dist.Work]:
        self._check_device([message.tensor for message in messages])
        with self.unfused():
            return self._hosts.deliver(messages)

    def can_fuse(self) -> bool:
        return self._is_whole or _this_thread.region is not None

    @contextlib.contextmanager
    def fused(self, what: str) -> Iterator[None]:
        """A region that all ranks run alike. Inside another, it is part of that. It needs `can_fuse`."""
        if _this_thread.region is not None:
            yield
            return

        @_disable_dynamo
        def agree(fingerprint: int, summary: str) -> None:
            detail = f"with {summary} (program {fingerprint:016x})"
            self.peers.agree(what, detail, fingerprint=fingerprint >> 1, remedy=_DIFFERENT_PROGRAMS)

        _C.launch_pending(self.device)
        with _transports_lock:
            smallest = min(other.peers.size for other in _transports if other.device == self.device)
        fewest_shards = -self.peers.largest(f"the start of {what}", -smallest)
        rendezvous = _C.Rendezvous(f"{what} in {self.peers.name}", self.peers.timeout.total_seconds(), agree)
        with _switched_to(FusedRegion(self, rendezvous, fewest_shards), self.device):
            yield

    def unfused(self) -> contextlib.AbstractContextManager[object]:
        if _this_thread.region is None:
            return contextlib.nullcontext()
        _C.launch_pending(self.device)
        return _switched_to(None, self.device)

    def _run(self, how: Exchange, detail: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        region = _this_thread.region
        if region is not None and (groups := region.scope._tiling_by(self)):
            return _C.Collective(how.kind, how.combiner, *layout_of(self._world, groups)).record(tensors)
        with self.unfused():
            self._agree_once(how.what, detail)
            alone = _C.Collective(how.kind, how.combiner, *layout_of(self._world, (self.members,)))
            return alone.run_alone(tensors, self._rendezvous(f"{how.what} {detail}"))

    def _agree_once(self, what: str, detail: str) -> None:
        """Later calls have only the timeout to guard them, which costs the hosts no wait."""
        if (what, detail) not in self._agreed or is_debugging():
            self.peers.agree(what, detail)
            self._agreed.add((what, detail))

    def _rendezvous(self, what: str) -> _C.Rendezvous:
        return _C.Rendezvous(f"{what} in {self.peers.name}", self.peers.timeout.total_seconds(), None)

    def _tiling_by(self, part: "DeviceTransport") -> tuple[Devices, ...]:
        """The groups into which `part` and its likes divide this one. Empty if they do not."""
        if part not in self._tilings:
            groups = []
            if set(part.members) <= set(self.members):
                groups = [part.members] if part.peers.size == self.peers.size else self._likes_of(part)
            covers = sorted(device for group in groups for device in group) == sorted(self.members)
            is_even = all(len(group) == part.peers.size for group in groups)
            self._tilings[part] = tuple(groups) if covers and is_even else ()
        return self._tilings[part]

    def _likes_of(self, part: "DeviceTransport") -> list[Devices]:
        """The groups that the other ranks use where this one uses `part`. A shared program must name them all."""
        texts = self.peers.share("a subgroup's first fused collective", json.dumps(part.members))
        return sorted({tuple(json.loads(text)) for text in texts})

    def _check_device(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.device != self.device:
                raise ValueError(f"{self.peers.name} was made for {self.device} but got a tensor on {tensor.device}")
