"""Cases for ranks.py: each collective gives what its definition says, computed here from every rank's input."""

import functools
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _coalescing_manager

from torch_systolic.cli import _collective_checks

DTYPES = "bfloat16,float16,float64,complex64,uint8,int8,int16,int64,bool,float8_e4m3fn"
CASES = [
    f"collectives.{case}"
    for case in (
        "reductions",
        f"dtypes:{DTYPES}",
        "movements",
        "long_shards",
        "odd_tensors",
        "messages",
        "other_forms",
        "subgroups",
        "bad_arguments",
    )
]


def given(rank, *shape, dtype=torch.float32):
    """A rank's input. Its values are small integers, so every reduction of them is exact."""
    values = torch.randint(-2, 4, shape, generator=torch.Generator().manual_seed(rank))
    if dtype.is_complex:
        return torch.complex(values.float(), values.float().flip(0)).to(dtype)
    return (values if dtype.is_signed else values.clamp(min=0)).to(dtype)


def everyones(*shape, dtype=torch.float32):
    return torch.stack([given(rank, *shape, dtype=dtype) for rank in range(dist.get_world_size())])


def mine(*shape, dtype=torch.float32):
    return given(dist.get_rank(), *shape, dtype=dtype).to("tpu")


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="tpu")


def same(actual, expected):
    if isinstance(actual, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            same(*pair)
    else:
        assert actual.device.type == "tpu"
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def reductions():
    rank, size = dist.get_rank(), dist.get_world_size()
    floats, integers, bools = (everyones(size * 2, 3, dtype=dtype) for dtype in (torch.float, torch.int, torch.bool))
    for op, inputs, expected in [
        (ReduceOp.SUM, floats, floats.sum(0)),
        (ReduceOp.AVG, floats, floats.mean(0)),
        (ReduceOp.MIN, floats, floats.amin(0)),
        (ReduceOp.MAX, floats, floats.amax(0)),
        (ReduceOp.PRODUCT, floats, floats.prod(0)),
        (ReduceOp.PREMUL_SUM(0.25), floats, floats.sum(0) / 4),
        (ReduceOp.AVG, integers, integers.sum(0).div(size, rounding_mode="trunc").int()),
        (ReduceOp.BXOR, integers, functools.reduce(torch.bitwise_xor, integers)),
        (ReduceOp.SUM, bools, bools.any(0)),
        (ReduceOp.MIN, bools, bools.all(0)),
    ]:
        whole, part = inputs[rank].to("tpu"), blank(2, 3, dtype=inputs.dtype)
        dist.reduce_scatter_single(part, whole, op)
        dist.all_reduce(whole, op)
        same([whole, part], [expected, expected.chunk(size)[rank]])

    large = torch.full((2,), 60000.0, dtype=torch.float16).to("tpu")
    dist.all_reduce(large, ReduceOp.AVG)
    same(large, torch.full((2,), 60000.0, dtype=torch.float16))
    reduced = mine(5)
    dist.reduce(reduced, dst=1)
    same(reduced, everyones(5).sum(0) if rank == 1 else given(rank, 5))
    part = blank(rank + 1)
    dist.reduce_scatter(part, [mine(other + 1) for other in range(size)])
    same(part, everyones(rank + 1).sum(0))


def dtypes(*names):
    for dtype in (getattr(torch, name) for name in names):
        inputs = everyones(3, dtype=dtype)
        total, sent, gathered = mine(3, dtype=dtype), mine(3, dtype=dtype), blank(*inputs.shape, dtype=dtype)
        dist.all_gather_single(gathered, total)
        dist.all_reduce(total)
        dist.broadcast(sent, 1)
        exact_total = inputs.to(torch.complex128 if dtype.is_complex else torch.float64).sum(0)
        same([total, sent, gathered], [exact_total.to(dtype), inputs[1], inputs])


def movements():
    rank, size = dist.get_rank(), dist.get_world_size()
    special = torch.tensor([float("nan"), -0.0, float("inf"), 1e-42])
    sent = (special if rank == 1 else torch.full((4,), float("nan"))).to("tpu")
    dist.broadcast(sent, 1)
    assert torch.equal(sent.cpu().view(torch.int32), special.view(torch.int32))

    parts = [blank(2, 3) for _ in range(size)]
    dist.all_gather(parts, mine(2, 3))
    same(parts, list(everyones(2, 3)))
    parts = [blank(other, 2) for other in range(size)]
    dist.all_gather(parts, mine(rank, 2))
    same(parts, [given(other, other, 2) for other in range(size)])

    parts = [blank(2, 3) for _ in range(size)] if rank == 1 else None
    dist.gather(mine(2, 3), parts, dst=1)
    same(parts or [], list(everyones(2, 3)) if rank == 1 else [])
    part = blank(2, 3)
    dist.scatter(part, parts, src=1)
    same(part, given(rank, 2, 3))

    received = blank(size, 2)
    dist.all_to_all_single(received, mine(size, 2))
    same(received, everyones(size, 2)[:, rank])
    # Rank i sends i * j rows to rank j, so rank 0 alone sees parts that are all of one size.
    counts = [rank * other for other in range(size)]
    received = blank(sum(counts), 2)
    dist.all_to_all_single(received, torch.full((sum(counts), 2), float(rank)).to("tpu"), counts, counts)
    same(received, torch.cat([torch.full((count, 2), float(other)) for other, count in enumerate(counts)]))
    parts = [blank(2) for _ in range(size)]
    dist.all_to_all(parts, list(mine(size, 2)))
    same(parts, list(everyones(size, 2)[:, rank]))


def long_shards():
    """They travel padded to whole tiles."""
    rank, size = dist.get_rank(), dist.get_world_size()
    for length in (65537, 65536 + 128, 65536):
        whole, part = blank(size * length), blank(length)
        dist.all_gather_single(whole, mine(length))
        dist.reduce_scatter_single(part, mine(size * length))
        same([whole, part], [everyones(length).flatten(), everyones(size * length).sum(0).chunk(size)[rank]])


def odd_tensors():
    rank, size = dist.get_rank(), dist.get_world_size()
    base, expected = mine(3, 4), given(rank, 3, 4)
    dist.all_reduce(base.t()[1:3])
    expected[:, 1:3] = everyones(3, 4).sum(0)[:, 1:3]
    scalar, empty, scalars = mine(), mine(0, 2), blank(size)
    dist.all_gather_single(scalars, scalar)
    dist.all_reduce(scalar)
    dist.all_reduce(empty)
    same([base, scalars, scalar, empty], [expected, everyones(), everyones().sum(), torch.empty(0, 2)])

    weight = mine(5).requires_grad_()
    dist.all_reduce(weight)
    assert (weight._version, weight.grad_fn) == (0, None)
    with torch.inference_mode():
        inferred = mine(5)
        dist.all_reduce(inferred)
    same([weight.detach(), inferred], [everyones(5).sum(0)] * 2)


def messages():
    rank, size = dist.get_rank(), dist.get_world_size()
    received = blank(2, 3)
    if rank == 0:
        dist.send(mine(2, 3), size - 1)
    if rank == size - 1:
        assert dist.recv(received, 0) == 0
        same(received, given(0, 2, 3))
    before, after = (rank - 1) % size, (rank + 1) % size
    ring = [dist.P2POp(dist.isend, mine(2, 3), after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(received, given(before, 2, 3))
    dist.barrier()


def other_forms():
    rank, size = dist.get_rank(), dist.get_world_size()
    total = everyones(5).sum(0)
    work = dist.all_reduce(mine(5), async_op=True)
    same(work.get_future().then(lambda future: future.value()[0]).wait(), total)
    assert work.wait()
    assert work.is_completed()

    # On one rank the two are a single value, which must not change the program.
    first = mine(5)
    tensors = [first, first.clone() if rank == 0 else mine(5), mine(2, dtype=torch.int32)]
    with _coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    same(tensors, [total, total, everyones(2, dtype=torch.int32).sum(0).int()])

    world = dist.group.WORLD
    same(functional.wait_tensor(functional.all_reduce(mine(5), "sum", world)), total)
    same(functional.all_gather_single(mine(2, 3), 1, world) + 0, torch.cat(list(everyones(2, 3)), 1))
    same(functional.reduce_scatter_single(mine(size, 2), "avg", 0, world) + 0, everyones(size, 2).mean(0)[rank, None])
    same(functional.all_to_all_single(mine(size, 2), None, None, world) + 0, everyones(size, 2)[:, rank])

    objects = [None] * size
    dist.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": other} for other in range(size)]
    objects = [f"from {rank}"]
    dist.broadcast_object_list(objects, 1)
    assert objects == ["from 1"]
    on_host = given(rank, 5)
    dist.all_reduce(on_host, async_op=True).wait()
    assert torch.equal(on_host, total)


def subgroups():
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("tpu", (size // 2, 2))
    for axis in (0, 1):
        total = mine(5)
        dist.all_reduce(total, group=mesh.get_group(axis))
        same(total, everyones(5)[dist.get_process_group_ranks(mesh.get_group(axis))].sum(0))
    # A group need not divide the world or have others like it, and the other ranks need not take part.
    for members in (range(1, size), [0, size - 1]):
        group = dist.new_group(members)
        if rank in members:
            sent = mine(5)
            dist.broadcast(sent, size - 1, group=group)
            same(sent, given(size - 1, 5))


def bad_arguments():
    rank, size = dist.get_rank(), dist.get_world_size()
    with pytest.raises(ValueError, match=rf"all_gather got float32\[2\] and float32\[1\].* {2 * size} elements"):
        dist.all_gather_single(blank(1), mine(2))
    with pytest.raises(ValueError, match=f"a list of {size} tensors"):
        dist.all_gather([blank(2)], mine(2))
    with pytest.raises(ValueError, match="cannot split"):
        dist.all_to_all_single(blank(size + 1), mine(size + 1))
    with pytest.raises(ValueError, match="tensors on cpu and tpu"):
        dist.all_gather_single(torch.empty(size), mine(1))
    with pytest.raises(TypeError, match=r"all_reduce \(band\) is not defined for torch.float32"):
        dist.all_reduce(mine(2), ReduceOp.BAND)

    kept = mine(7 + (rank == 1))
    with pytest.raises(dist.DistBackendError, match=r"disagree(.|\n)*rank 1: all_reduce \(sum\) of float32\[8\]"):
        dist.all_reduce(kept)
    same(kept, given(rank, 7 + (rank == 1)))
    with pytest.raises(dist.DistBackendError, match=r"rank 0: broadcast from rank 0(.|\n)*broadcast from rank 1"):
        dist.broadcast(mine(9), min(rank, 1))
    total = mine(5)
    dist.all_reduce(total)
    same(total, everyones(5).sum(0))


def local_rank_as_index():
    """As a script for CUDA names its device."""
    device = torch.device("tpu", int(os.environ["LOCAL_RANK"]))
    torch.tpu.set_device(device)
    assert (torch.tpu.current_device(), torch.ones(1).to(device).device.index) == (0, 0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device), device_ids=[device.index])
    model(mine(3, 2)).sum().backward()
    same(model.module.weight.grad, everyones(3, 2).sum(1).mean(0, keepdim=True))


def messages_by_tag():
    if dist.get_rank() == 1:
        for work in [dist.isend(mine(2) + tag, 0, tag=tag) for tag in (1, 2)]:
            work.wait()
    if dist.get_rank() == 0:
        first, second = blank(2), blank(2)
        assert (dist.recv(second, tag=2), dist.recv(first, 1, tag=1)) == (1, 1)
        same([first, second], [given(1, 2) + 1, given(1, 2) + 2])


def selftest():
    ranks = _collective_checks.Ranks(dist.new_group(), timedelta(minutes=5))
    for name in _collective_checks.CHECKS:
        _collective_checks.run(name, ranks)
