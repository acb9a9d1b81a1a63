"""Cases for ranks.py with `--threads`: what is one program, and what ranks that differ are told."""

import contextlib
import threading
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

from tests.distributed.collectives import blank, everyones, given, mine, same
from torch_systolic._runtime import events
from torch_systolic.distributed import traffic_of

spmd_safe = torch.tpu.distributed.spmd_safe

CASES = [
    f"fusion.{case}"
    for case in [
        "alone_by_default",
        "in_spmd_safe",
        "in_compiled_graphs",
        "over_a_mesh",
        "with_a_message",
        "mismatch",
        "raising",
        "debug_mode",
    ]
]


@contextlib.contextmanager
def launched_collectives():
    """Yields a list that gets the kinds in each of this rank's programs that has any."""
    programs, thread = [], threading.get_ident()

    def note(event):
        if isinstance(event, events.Launch) and threading.get_ident() == thread:
            kinds = sorted(one.kind for one in traffic_of(event.program.stablehlo()))
            programs.extend([kinds] if kinds else [])

    with events.observe(note):
        yield programs


def step(x):
    size = dist.get_world_size()
    whole, part = blank(size, 3), blank(3)
    dist.all_gather_single(whole, x * 2)
    dist.reduce_scatter_single(part, whole + 1)
    # The offset and the number differ by rank, and the program must not.
    own = whole[dist.get_rank()] * float(dist.get_rank())
    dist.broadcast(own, size - 1)
    return part + own


def expected_of_step():
    rank, size = dist.get_rank(), dist.get_world_size()
    return (given(rank, 3) * 2 + 1) * size + given(size - 1, 3) * 2 * (size - 1)


def alone_by_default():
    for turn in range(2):
        x = mine(3) + 0
        # One rank's extra reads and work cut its pending work elsewhere.
        if dist.get_rank() == turn:
            assert (x * x).sum().item() >= 0
        with launched_collectives() as programs:
            result = step(x)
        assert programs == [["all_gather"], ["reduce_scatter"], ["all_reduce"]]
        same(result, expected_of_step())


def in_spmd_safe():
    for turn in range(2):
        x = mine(3) + 0
        extra = x.sum() if dist.get_rank() == turn else None
        with launched_collectives() as programs:
            result = spmd_safe(step)(x)
        assert programs == [["all_gather", "all_reduce", "reduce_scatter"]]
        # Nothing that needs the others is left pending.
        if extra is not None:
            same([result, extra], [expected_of_step(), given(turn, 3).sum()])
        dist.barrier()

    with spmd_safe():
        total, at_root = mine(3), mine(3)
        dist.all_reduce(total)
        dist.reduce(at_root, 0)
        same(total, everyones(3).sum(0))
        dist.all_reduce(at_root, dist.ReduceOp.MAX)
    same(at_root, torch.cat([everyones(3).sum(0, keepdim=True), everyones(3)[1:]]).amax(0))


def in_compiled_graphs():
    rank, size = dist.get_rank(), dist.get_world_size()

    def function(x, rank):
        total = functional.all_reduce(x * 2, "sum", dist.group.WORLD)
        return functional.all_gather_single(total[rank, None] + rank, 0, dist.group.WORLD)

    # Dynamo keeps its graphs on the code object, which the threads would share.
    own = types.FunctionType(function.__code__.replace(), globals())
    compiled = torch.compile(spmd_safe(own) if rank == 0 else own, fullgraph=True, dynamic=False)
    for _ in range(2):
        with launched_collectives() as programs:
            result = compiled(mine(size), rank)
        assert programs == [["all_gather", "all_reduce"]]
        same(result, everyones(size).sum(0) * 2 + torch.arange(size))


def over_a_mesh():
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("tpu", (size // 2, 2))
    total = mine(3)
    with launched_collectives() as programs, spmd_safe():
        for axis in (0, 1):
            dist.all_reduce(total, group=mesh.get_group(axis))
    assert programs == [["all_reduce", "all_reduce"]]
    same(total, everyones(3).sum(0))

    # Each pair is alike within itself, but unlike the other, so no program may name them all.
    pair, total = mesh.get_group(1), mine(3)
    with launched_collectives() as programs, spmd_safe(group=pair):
        for _ in range(1 + rank // 2):
            dist.all_reduce(total, group=pair)
    assert programs == []
    same(total, everyones(3)[dist.get_process_group_ranks(pair)].sum(0) * 2 ** (rank // 2))


def with_a_message():
    """Only the receiver writes into its tensor, which must not reach the programs that all ranks share."""
    rank = dist.get_rank()
    rows, total = mine(2, 3), mine(3)
    with launched_collectives() as programs, spmd_safe():
        if rank == 0:
            dist.send(rows[0], 1)
        if rank == 1:
            dist.recv(rows[1], 0)
        dist.all_reduce(total)
    assert programs == [["all_reduce"]]
    same([rows[1], total], [given(0, 2, 3)[0] if rank == 1 else given(rank, 2, 3)[1], everyones(3).sum(0)])


def mismatch():
    """Also where the other ranks have met their program before."""
    x = mine(3)

    def run(differs):
        with spmd_safe():
            total = x.sin() if differs else x + 1
            dist.all_reduce(total)
        return total

    same(run(False), (everyones(3) + 1).sum(0))
    with pytest.raises(
        dist.DistBackendError, match=r"(?s)disagree.*ranks 0, 2, 3: spmd_safe with 1 all_reduce.*rank 1:"
    ):
        run(dist.get_rank() == 1)
    same([x, run(False)], [given(dist.get_rank(), 3), (everyones(3) + 1).sum(0)])


def raising():
    total = mine(3)
    with pytest.raises(KeyError), spmd_safe():
        dist.all_reduce(total)
        raise KeyError
    same(total, everyones(3).sum(0))

    with pytest.raises(KeyError if dist.get_rank() == 1 else dist.DistBackendError), spmd_safe():
        dist.all_reduce(total)
        if dist.get_rank() == 1:
            raise KeyError
        total += 1
    with pytest.raises(RuntimeError, match="needs a collective that only its spmd_safe block"):
        total.cpu()


def debug_mode():
    """Each of the two shapes has been agreed on before, so only debug mode compares them."""
    for length in (3, 4):
        dist.all_reduce(mine(length))
    dist.barrier()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        for device in ("tpu", "cpu"):
            with pytest.raises(dist.DistBackendError, match=r"rank 1: all_reduce .*float32\[4\]"):
                dist.all_reduce(torch.ones(3 + (dist.get_rank() == 1)).to(device))
    finally:
        dist.barrier()
        dist.set_debug_level(dist.DebugLevel.OFF)
