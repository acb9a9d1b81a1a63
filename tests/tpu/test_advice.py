"""A plan's account of its peak, and its remedies: each is applied, and the job is planned again."""

import dataclasses
import functools
import gc

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from tests.support import needs_linear_cross_entropy
from torch_systolic.plan import plan


@dataclasses.dataclass(frozen=True)
class Job:
    width: int = 2048
    tokens: int = 24576
    classes: int = 1000
    layers: int = 12
    dtype: torch.dtype = torch.float32
    checkpoints: bool = False
    chunks_loss: bool = False
    devices: int = 1
    compiles: bool = False


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 6144), nn.Linear(6144, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.blocks = job, nn.ModuleList(Block(job.width) for _ in range(job.layers))
        self.head = nn.Linear(job.width, job.classes, bias=False)

    def forward(self, x, labels):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.job.checkpoints else block(x)
        if self.job.chunks_loss:
            return F.linear_cross_entropy(x, self.head.weight, labels)
        return F.cross_entropy(self.head(x), labels)


def train(job):
    with torch.device("meta"):
        model = Model(job).to(job.dtype)
    if job.devices > 1:
        dist.init_process_group("tpu_dist")
        mesh = init_device_mesh("tpu", (job.devices,))
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
    for weight in model.to_empty(device="tpu").parameters():
        nn.init.zeros_(weight)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        batch = torch.empty(job.tokens, job.width, dtype=job.dtype).to("tpu"), torch.zeros(job.tokens).long().to("tpu")
        loss = (torch.compile(model) if job.compiles else model)(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()


@functools.cache
def report_of(job):
    gc.collect()
    with plan(f"v5e-{job.devices}", dry=True, quick=True) as planned, torch.tpu.size_buckets(False):
        train(job)
    return planned.report


def remedy_of(job, name):
    return next(one for one in report_of(job).remedies if one.name == name)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_peak_is_split_by_role_and_by_line(compiles):
    job = Job(compiles=compiles)
    report = report_of(job)
    shares = {share.role: share for share in report.shares}
    weights = 4 * job.width * (job.layers * 2 * 6144 + job.classes)
    assert shares["weights"].bytes == pytest.approx(weights, rel=0.01)
    assert shares["optimizer state"].bytes == pytest.approx(2 * weights, rel=0.01)
    assert shares["activations"].bytes > job.layers * job.tokens * 6144 * 4
    assert sum(share.bytes for share in report.shares) == pytest.approx(report.peak_bytes)
    largest = shares["activations"].largest_tensors[0]
    assert largest.type == f"float32[{job.tokens}, 6144]"
    assert largest.place == f"{__file__}:{Block.forward.__code__.co_firstlineno + 1}"
    totals = list(map(sum, zip(*report.timeline.values(), strict=True)))
    assert max(totals) == pytest.approx(report.peak_bytes, rel=0.01) and max(report.timeline["gradients"]) > 0
    assert report.step.flops == pytest.approx(6 * job.tokens * weights / 4, rel=0.05)


@pytest.mark.parametrize(
    ("name", "job", "change"),
    [
        ("bfloat16", Job(), {"dtype": torch.bfloat16}),
        ("checkpointing", Job(), {"checkpoints": True}),
        ("smaller micro-batch", Job(), {"tokens": 12288}),
        pytest.param(
            "chunked cross-entropy",
            Job(classes=128_000, layers=4),
            {"chunks_loss": True},
            marks=needs_linear_cross_entropy,
        ),
        ("sharding", Job(width=8192, tokens=1000, layers=16), {"devices": 4}),
    ],
)
def test_a_remedy_saves_the_memory_that_was_predicted(name, job, change):
    before, after, remedy = report_of(job), report_of(dataclasses.replace(job, **change)), remedy_of(job, name)
    assert not before.fits and remedy.action in " ".join(str(before).split())
    assert name != "sharding" or "over 4 devices" in remedy.action
    assert remedy.saved_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.15)


@pytest.mark.parametrize(
    ("name", "job", "change"),
    [
        ("bfloat16", Job(), {"dtype": torch.bfloat16}),
        ("sizes that fill the matrix unit", Job(width=520, layers=2), {"width": 512}),
    ],
)
def test_a_remedy_saves_the_time_that_was_predicted(name, job, change):
    before, after = report_of(job).step, report_of(dataclasses.replace(job, **change)).step
    assert remedy_of(job, name).saved_seconds == pytest.approx(
        before.estimated_seconds - after.estimated_seconds, rel=0.15
    )


def test_a_remedy_that_has_been_applied_is_not_offered():
    assert "bfloat16" not in [one.name for one in report_of(Job(dtype=torch.bfloat16)).remedies]
    assert "checkpointing" not in [one.name for one in report_of(Job(checkpoints=True)).remedies]
