"""What `init_process_group` and `new_group` do: the ranks introduce themselves, and choose how to move data."""

import json
import os
import uuid
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from torch_systolic import _C
from torch_systolic._host import availability, launch
from torch_systolic._runtime import startup
from torch_systolic.distributed import _rehearsal
from torch_systolic.distributed._device import DeviceTransport
from torch_systolic.distributed._group import Group, groups
from torch_systolic.distributed._host import HostTransport
from torch_systolic.distributed._layout import Devices
from torch_systolic.distributed._mesh import position_of
from torch_systolic.distributed._peers import Peers, listed
from torch_systolic.distributed._transport import Transport

_INTERPRETER = uuid.uuid4().hex


class _Member(NamedTuple):
    process: str
    is_on_chip: bool
    device_id: int
    position: list[int]


def create(options: Any) -> dist.ProcessGroup:
    """A whole ProcessGroup rather than a backend for one, so that it serves CPU tensors however it was asked for."""
    rank, size = options.group_rank, options.group_size
    peers = Peers(options.group_id, rank, options.global_ranks_in_group or range(size), options.timeout)
    device = torch.device("tpu", torch.accelerator.current_device_index())
    if _rehearsal.is_on() and size > 1:
        world = _world_around(peers.global_ranks)
        rehearsed = _rehearsal.RehearsedTransport(peers, device, peers.global_ranks, world) if world else None
        group = Group(rehearsed or Transport(peers), [[]] * size)
    else:
        group = _gather(peers, device, options.store, is_world=not options.global_ranks_in_group)

    process_group = dist.ProcessGroup(options.store, rank, size)
    backend = _C.process_group_backend(rank, size, group.serve)
    for device_type in ("tpu", "cpu"):
        process_group._register_backend(torch.device(device_type), dist.ProcessGroup.BackendType.CUSTOM, backend)
    process_group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    groups[process_group] = group
    return process_group


def _gather(peers: Peers, device: torch.device, store: Store, is_world: bool) -> Group:
    if peers.size == 1:
        return Group(Transport(peers), [[]])
    # torchrun's store outlives a group, and a new group of the same name must not read the old one's keys.
    store = PrefixStore(str(store.add(f"attempts/{peers.rank}", 1)), store)
    if is_world and not _C.is_started():
        launch.claim_device(peers.rank, peers.size, store)
    members = [_Member(*json.loads(text)) for text in peers.introduce(store, json.dumps(_this_member(device)))]
    peers.connect(store)
    return Group(_choose_transport(peers, device, members), [member.position for member in members])


def _this_member(device: torch.device) -> _Member:
    process = f"{_INTERPRETER} {os.getpid()}"
    if not availability.runs_on_chips():
        # The CPU plugin numbers its devices from 0, and a program that has no use for it should not load it.
        return _Member(process, False, device.index, [])
    startup.start()
    attributes = _C.device_attributes(device.index)
    return _Member(process, True, attributes["id"], position_of(attributes))


def _world_around(members: Devices) -> Devices | None:
    """The devices that a group's programs name, or None if groups of its size cannot cover them."""
    default = groups.get(dist.group.WORLD) if dist.group.WORLD is not None else None
    world = default.transport.members if default and isinstance(default.transport, DeviceTransport) else members
    return world if len(world) % len(members) == 0 else None


def _choose_transport(peers: Peers, device: torch.device, members: list[_Member]) -> Transport:
    ids = tuple(member.device_id for member in members)
    if any(member.is_on_chip for member in members):
        _check_one_slice(peers, members)
    elif len({member.process for member in members}) > 1 or len(set(ids)) < len(ids):
        # The CPU plugin has collectives only among the devices of one process.
        return HostTransport(peers)
    world = _world_around(ids)
    return DeviceTransport(peers, device, ids, world) if world else HostTransport(peers)


def _check_one_slice(peers: Peers, members: list[_Member]) -> None:
    ids = [member.device_id for member in members]
    if without := [rank for rank, member in zip(peers.global_ranks, members, strict=True) if not member.is_on_chip]:
        raise RuntimeError(
            f"{listed(without)} found no TPU, unlike the others. Run `systolic info` there, or set "
            "TORCH_TPU_PLATFORM=cpu on all of them"
        )
    if len(set(ids)) < len(ids):
        raise RuntimeError(
            f"the ranks of {peers.name} hold the TPU devices {ids}, so they are not parts of one slice. Start them "
            "with torchrun, or call init_process_group before the device is first used"
        )
