"""torch.accelerator.Graph behaves as a CUDA graph does."""

import copy
import threading

import pytest
import torch
from torch import nn

from tests.support import counted

pytestmark = pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this PyTorch has no Graph")


def test_capturing_computes_nothing_and_each_replay_does():
    x, graph = torch.zeros(4).to("tpu"), torch.accelerator.Graph()
    with counted() as counts, torch.Stream(), graph:
        assert torch.tpu.is_current_stream_capturing()
        x += 1
    assert (counts["executions"], x.tolist()) == (0, [0] * 4)
    graph.replay()
    graph.replay()
    assert x.tolist() == [2] * 4


def test_a_replay_reads_its_inputs_anew_and_overwrites_its_outputs():
    model, x = nn.Linear(3, 2), torch.empty(5, 3, device="tpu")
    on_device, graph = copy.deepcopy(model).to("tpu"), torch.accelerator.Graph()
    with torch.no_grad(), graph:
        y = on_device(x[1:]).relu()
    for _ in range(2):
        batch = torch.randn(5, 3)
        x.copy_(batch)
        graph.replay()
        torch.testing.assert_close(y.cpu(), model(batch[1:]).relu())


def test_a_whole_training_step():
    reference = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())
    model = copy.deepcopy(reference).to("tpu")
    ours, theirs = torch.optim.Adam(model.parameters(), capturable=True), torch.optim.Adam(reference.parameters())
    for group in ours.param_groups + theirs.param_groups:
        group["eps"] = 1e-3

    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    batches, x, graph = torch.randn(4, 6, 3), torch.empty(6, 3, device="tpu"), torch.accelerator.Graph()
    step(model, ours, x.copy_(batches[0]))
    with graph:
        step(model, ours, x)
    for batch in batches[1:]:
        x.copy_(batch)
        graph.replay()
    for batch in batches:
        step(reference, theirs, batch)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)


def test_an_optimizer_that_counts_on_the_host_is_refused():
    weight = torch.ones(2, device="tpu", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    with pytest.raises(RuntimeError, match="capturable=True"), torch.accelerator.Graph():
        torch.optim.Adam([weight]).step()


def test_replays_draw_what_the_same_calls_would():
    expected = [torch.rand(3, device="tpu").tolist() for _ in range(3)]
    torch.manual_seed(0)
    graph = torch.accelerator.Graph()
    with graph:
        drawn = torch.rand(3, device="tpu")
    assert [(graph.replay(), drawn.tolist())[1] for _ in range(2)] + [torch.rand(3, device="tpu").tolist()] == expected


def test_a_read_raises_and_loses_nothing():
    x = torch.ones(2).to("tpu")
    with pytest.raises(RuntimeError, match="being captured"), torch.accelerator.Graph():
        x.add_(1).sum().item()
    assert x.tolist() == [1, 1]


def test_another_thread_sees_the_real_tensors_meanwhile():
    x, seen = torch.ones(2).to("tpu"), []
    with torch.accelerator.Graph():
        x *= 5
        thread = threading.Thread(target=lambda: seen.append((x + 1).tolist()))
        thread.start()
        thread.join()
    assert seen == [[2, 2]]


def test_misuse_is_named(tmp_path):
    graph, x = torch.accelerator.Graph(), torch.ones(2).to("tpu")
    for method in (graph.replay, graph.pool, graph.capture_end):
        with pytest.raises(RuntimeError, match="capture"):
            method()
    with graph:
        y = x + 1
    with pytest.raises(RuntimeError, match="reset"):
        graph.capture_begin()
    graph.enable_debug_mode()
    graph.debug_dump(str(tmp_path / "graph"))
    assert "stablehlo.add" in (tmp_path / "graph").read_text()
    del x
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()
    graph.reset()
    with graph:
        y.fill_(3)
    graph.replay()
    assert y.tolist() == [3, 3]
