"""Cases for ranks.py in which the last rank fails. They leave the ranks out of step, so they come last."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.distributed.collectives import mine
from torch_systolic import _C
from torch_systolic.distributed._transport import Combiner, Kind

SHORT = timedelta(seconds=2)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def never_joins():
    if not is_last():
        with pytest.raises(dist.DistStoreError, match=rf"rank {dist.get_world_size() - 1} did not join .* within 2 s"):
            dist.new_group(timeout=SHORT)
    dist.barrier()


def skips_a_collective():
    """The ranks have run it before. It is large, since the CPU plugin would run a small one on the calling thread."""
    group = dist.new_group()
    x = mine(1 << 16)
    dist.all_reduce(x, group=group)
    torch.tpu.synchronize()
    dist.barrier()
    group.set_timeout(SHORT)
    if not is_last():
        with pytest.raises(RuntimeError, match=r"all_reduce \(sum\) .*in process group .* within 2 s"):
            dist.all_reduce(x, group=group)
            x.cpu()
    else:
        # Alive, but elsewhere.
        time.sleep(2 * SHORT.total_seconds())


def is_killed():
    dist.barrier()
    if is_last():
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="all_gather in process group 0 failed on rank 0"):
        dist.all_gather_single(mine(dist.get_world_size()), mine(1))
    with pytest.raises(dist.DistBackendError, match="barrier in process group 0 failed"):
        dist.barrier()


def launches_without_a_device():
    """For the strict plugin: two ranks launch a program that names four devices, as the process group never does."""
    dist.barrier()
    if dist.get_rank() < 2:
        pairs = _C.Collective(Kind.ALL_REDUCE, Combiner.SUM, [0, 1, 2, 3], [0, 1, 2, 3], 2)
        os.environ["STRICT_PATIENCE"] = "1"
        with pytest.raises(RuntimeError, match="names 4 devices, and not all of them launched it"):
            pairs.run_alone([mine(3)], _C.Rendezvous("a pair", 60, None))[0].cpu()
