"""The checks of `systolic selftest` under torchrun.

Each makes its calls in a group of all ranks, and gives pairs of a result and what it must be. They are compared only
afterwards, so that a wrong value leaves the ranks in step.
"""

import warnings
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from torch_systolic.distributed import spmd_safe

_Pairs = list[tuple[Tensor, Tensor]]
_WIDTH = 130


class Ranks:
    """This rank's view of a group that holds them all."""

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self.group, self.timeout = group, timeout
        self.rank, self.size = group.rank(), group.size()
        self.last = self.size - 1
        # By rank, each with a row for every rank. Whole numbers this small add up exactly.
        shape, source = (self.size, self.size, _WIDTH), torch.Generator().manual_seed(0)
        self.inputs = torch.randint(-9, 9, shape, generator=source, dtype=torch.float32)

    def own(self) -> Tensor:
        return self.inputs[self.rank].to("tpu")

    def blank(self, *shape: int) -> Tensor:
        return torch.zeros(*shape, _WIDTH, device="tpu")

    def alternate(self) -> dist.ProcessGroup:
        """The even ranks or the odd ones, whichever hold this one."""
        halves = [list(range(first, self.size, 2)) for first in (0, 1)]
        own: dist.ProcessGroup = dist.new_subgroups_by_enumeration(halves, self.timeout)[0]
        return own


CHECKS: dict[str, Callable[[Ranks], _Pairs]] = {}


def run(name: str, ranks: Ranks) -> None:
    for number, (result, expected) in enumerate(CHECKS[name](ranks)):
        actual = result.cpu()
        if actual.shape != expected.shape or not actual.equal(expected):
            raise AssertionError(f"result {number}, {expected.dtype} {list(expected.shape)}, is wrong")


def _check(function: Callable[[Ranks], _Pairs]) -> None:
    CHECKS[function.__name__] = function


@_check
def all_reduce(ranks: Ranks) -> _Pairs:
    x, signs = ranks.inputs, (ranks.inputs >= 0) * 2.0 - 1
    pairs = []
    for op, inputs, expected in [
        (dist.ReduceOp.SUM, x, x.sum(0)),
        (dist.ReduceOp.SUM, x.long() << 33, x.long().sum(0) << 33),
        (dist.ReduceOp.MAX, x.bfloat16(), x.bfloat16().amax(0)),
        (dist.ReduceOp.MIN, x.int(), x.int().amin(0)),
        (dist.ReduceOp.PRODUCT, signs, signs.prod(0)),
    ]:
        pairs.append((inputs[ranks.rank].to("tpu"), expected))
        dist.all_reduce(pairs[-1][0], op, ranks.group)
    return pairs


@_check
def broadcast(ranks: Ranks) -> _Pairs:
    dist.broadcast(x := ranks.own(), ranks.last, ranks.group)
    return [(x, ranks.inputs[ranks.last])]


@_check
def reduce(ranks: Ranks) -> _Pairs:
    dist.reduce(x := ranks.own(), ranks.last, group=ranks.group)
    return [(x, ranks.inputs.sum(0) if ranks.rank == ranks.last else ranks.inputs[ranks.rank])]


@_check
def all_gather(ranks: Ranks) -> _Pairs:
    dist.all_gather(rows := list(ranks.blank(ranks.size)), ranks.own()[0], ranks.group)
    return [(torch.stack(rows), ranks.inputs[:, 0])]


@_check
def gather(ranks: Ranks) -> _Pairs:
    rows = list(ranks.blank(ranks.size)) if ranks.rank == ranks.last else None
    dist.gather(ranks.own()[0], rows, ranks.last, ranks.group)
    return [(torch.stack(rows), ranks.inputs[:, 0])] if rows else []


@_check
def scatter(ranks: Ranks) -> _Pairs:
    rows = list(ranks.own()) if ranks.rank == ranks.last else None
    dist.scatter(row := ranks.blank(), rows, ranks.last, ranks.group)
    return [(row, ranks.inputs[ranks.last, ranks.rank])]


@_check
def reduce_scatter(ranks: Ranks) -> _Pairs:
    dist.reduce_scatter(row := ranks.blank(), list(ranks.own()), group=ranks.group)
    return [(row, ranks.inputs.sum(0)[ranks.rank])]


@_check
def all_to_all(ranks: Ranks) -> _Pairs:
    dist.all_to_all_single(rows := ranks.blank(ranks.size), ranks.own(), group=ranks.group)
    return [(rows, ranks.inputs[:, ranks.rank])]


@_check
def objects(ranks: Ranks) -> _Pairs:
    """These and the barrier need only the hosts' own network."""
    dist.all_gather_object(heard := [-1] * ranks.size, ranks.rank, ranks.group)
    dist.barrier(ranks.group)
    return [(torch.tensor(heard), torch.arange(ranks.size))]


@_check
def subgroup(ranks: Ranks) -> _Pairs:
    """The halves make unequal numbers of calls, so that no program of one can serve the other."""
    half, x, calls = ranks.alternate(), ranks.own(), 1 + ranks.rank % 2
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a subgroup's collective goes through the hosts")
        for _ in range(calls):
            dist.all_reduce(x, group=half)
    return [(x, ranks.inputs[ranks.rank % 2 :: 2].sum(0) * half.size() ** (calls - 1))]


@_check
def send(ranks: Ranks) -> _Pairs:
    """Round a ring."""
    before, received = (ranks.rank - 1) % ranks.size, ranks.blank(ranks.size)
    sending = dist.isend(ranks.own(), (ranks.rank + 1) % ranks.size, ranks.group)
    dist.recv(received, before, ranks.group)
    assert sending is not None
    sending.wait()
    return [(received, ranks.inputs[before])]


@_check
def fused(ranks: Ranks) -> _Pairs:
    """On chips, one program holds the arithmetic and the collectives of the world and of both halves."""
    half, x, y = ranks.alternate(), ranks.own(), ranks.own()
    with spmd_safe(group=ranks.group):
        dist.all_reduce(x.mul_(2), group=half)
        dist.all_reduce(y.add_(1), group=ranks.group)
    return [(x, 2 * ranks.inputs[ranks.rank % 2 :: 2].sum(0)), (y, ranks.inputs.sum(0) + ranks.size)]
