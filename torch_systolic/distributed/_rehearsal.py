"""Running a distributed script as rank 0 of a slice that is not there, in a dry run."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from torch_systolic._patches.dry_run import rendezvous
from torch_systolic.distributed._device import DeviceTransport
from torch_systolic.distributed._host import HostTransport
from torch_systolic.distributed._layout import Devices, completed
from torch_systolic.distributed._peers import Peers
from torch_systolic.distributed._transport import Exchange, Message, Transport

# As much as a dry run computes of floats.
_MOST_MIRRORED_BYTES = 1 << 20

_is_on = False


def is_on() -> bool:
    return _is_on


@contextlib.contextmanager
def as_rank_zero(world_size: int) -> Iterator[None]:
    """Makes this process look as if torchrun had started it as the first of `world_size` ranks. Use it in a dry run.

    `init_process_group` then waits for nobody and opens no socket. Collectives on the device are recorded as they are
    on chips, for the devices 0 to `world_size` - 1, and never run. Floats that come out of one are unknown. CPU tensors
    and small integers, which steer scripts, come out as if every rank had put in what this one did.
    """
    global _is_on
    if world_size < 1:
        raise ValueError(f"the world size is {world_size}; it must be 1 or more")
    if dist.is_initialized():
        raise RuntimeError("a process group exists already; call destroy_process_group() first")

    variables = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
    }
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    _is_on = True
    try:
        with rendezvous.alone_as_rank_zero(world_size):
            yield
    finally:
        _is_on = False
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        if dist.is_initialized():
            dist.destroy_process_group()


class _RehearsedHosts(HostTransport):
    """Reads what would be sent, so that programs end where they would, and a plan counts the reads."""

    def deliver(self, messages: Sequence[Message]) -> list[dist.Work]:
        for tensor, source, _, _ in messages:
            if source == self.peers.rank:
                tensor.cpu()
            else:
                tensor.copy_(torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"))
        return []

    def _exchange(self, how: Exchange, x: torch.Tensor) -> torch.Tensor:
        if x.nbytes <= _MOST_MIRRORED_BYTES:
            return self._mirrored(how, x)
        return x.new_zeros(self._mirrored(how, x.to("meta")).shape)


class RehearsedTransport(DeviceTransport):
    def __init__(self, peers: Peers, device: torch.device, members: Devices, world: Devices) -> None:
        super().__init__(peers, device, members, world)
        self._hosts = _RehearsedHosts(peers)

    def exchange(self, how: Exchange, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if all(x.is_cpu for x in tensors):
            return Transport.exchange(self, how, tensors)
        return [
            result if x.is_floating_point() or x.nbytes > _MOST_MIRRORED_BYTES else self._mirrored(how, x)
            for x, result in zip(tensors, super().exchange(how, tensors), strict=True)
        ]

    def deliver(self, messages: Sequence[Message]) -> list[dist.Work]:
        return super().deliver([message for message in messages if not message.tensor.is_cpu])

    def _likes_of(self, part: DeviceTransport) -> list[Devices]:
        return completed(self.members, (part.members,))
