"""Loops whose counts, lengths or lists of ops change."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import counted


def assert_settles(steps, early, allowance=0):
    """`steps(device)` yields tensors. They must be the CPU's, and the later ones must compile next to nothing."""

    def run(device):
        torch.manual_seed(0)
        return (result.detach().cpu() for result in steps(device))

    expected, running = list(run("cpu")), run("tpu")
    results = [next(running) for _ in range(early)]
    with counted() as counts:
        results += running
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)
    assert counts["programs"] <= allowance


@pytest.mark.parametrize("trains", [False, True])
def test_a_loop_over_the_experts_that_have_tokens_settles(trains):
    def steps(device):
        experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(24)).to(device)
        optimizer = torch.optim.SGD(experts.parameters(), lr=0.1)
        for _ in range(36):
            x, counts = torch.randn(40, 6).to(device), torch.randint(24, (40,)).bincount(minlength=24).tolist()
            with torch.set_grad_enabled(trains):
                runs = zip(experts, x.split(counts), strict=True)
                outputs = torch.cat([expert(run).tanh() for expert, run in runs if len(run)])
            if trains:
                outputs.square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            yield outputs

    assert_settles(steps, early=24, allowance=2)


def test_a_model_behind_a_batch_of_ragged_pieces_stays_one_program():
    def steps(device):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) for _ in range(4))).to(device)
        for _ in range(30):
            edges = (torch.randperm(39)[: int(torch.randint(3, 20, ()))] + 1).sort().values
            with torch.no_grad():
                yield model(torch.cat([piece.to(device) * 2 for piece in torch.randn(40, 6).tensor_split(edges)]))

    assert_settles(steps, early=20, allowance=1)


def test_accumulated_micro_batches_need_the_memory_of_one():
    layer = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))
    model = nn.Sequential(layer, copy.deepcopy(layer)).to("tpu")

    def peak(count):
        model.zero_grad()
        torch.tpu.synchronize()
        before = torch.tpu.memory_allocated()
        torch.tpu.reset_peak_memory_stats()
        for _ in range(count):
            model(torch.randn(2048, 16).to("tpu")).square().mean().backward()
        torch.tpu.synchronize()
        return torch.tpu.max_memory_allocated() - before

    one, two, eight = peak(1), peak(2), peak(8)
    assert eight < 1.05 * two < 1.5 * one


def test_a_sampler_compiles_nothing_for_a_new_count_of_steps():
    def steps(device):
        model = nn.Sequential(nn.Linear(5, 9), nn.SiLU(), nn.Linear(9, 5)).to(device)
        for count in (20, 25, 31, 12, 40):
            x = torch.randn(2, 5).to(device)
            with torch.no_grad():
                for step in range(count):
                    x = x - model(x) / (step + 2)
            yield x

    assert_settles(steps, early=2)


def test_ctc_over_changing_lengths_settles():
    def steps(device):
        for _ in range(16):
            frames = int(torch.randint(17, 30, ()))
            scores = torch.randn(frames, 2, 5).to(device).requires_grad_()
            labels = torch.randint(1, 5, (2, 4)).to(device)
            F.ctc_loss(scores.log_softmax(-1), labels, (frames, frames - 3), (4, 2)).backward()
            yield scores.grad

    assert_settles(steps, early=8)


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
def test_adaptive_pooling_of_changing_sizes_settles(pool):
    def steps(device):
        for _ in range(24):
            yield pool(torch.randn(2, 2, *torch.randint(33, 60, (2,))).to(device), 3)

    assert_settles(steps, early=12, allowance=1)
