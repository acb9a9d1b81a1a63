"""A step that cannot be given its memory costs that step and nothing else."""

import contextlib
import copy
import functools

import pytest
import torch
from accelerate.utils import find_executable_batch_size
from torch import nn

from tests.support import run_python

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.1, weight_decay=0.5),
    "fused": functools.partial(torch.optim.AdamW, lr=0.1, fused=True),
}


class Model(nn.Module):
    """Its memory grows with the square of the batch."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))

    def forward(self, x):
        y = self.layers(x)
        pairs = (y @ y.T / 8).softmax(-1)
        return ((pairs @ pairs).tanh() * pairs).sum()


def too_many_rows():
    """One matrix of pairs fits, so that recording raises nothing."""
    return int((torch.tpu.mem_get_info()[1] / 5) ** 0.5)


def batch(rows, device):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows)).to(device)


def step(model, optimizer, rows):
    optimizer.zero_grad()
    loss = model(batch(rows, next(model.parameters()).device))
    loss.backward()
    optimizer.step()
    return loss


def assert_same_state(model, reference, **tolerance):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False, **tolerance)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_keep_their_values_and_a_smaller_batch_trains(name, steps_before):
    model = Model().to("tpu")
    optimizer = OPTIMIZERS[name](model.parameters())
    for _ in range(steps_before):
        step(model, optimizer, 4).item()
    before, moments = copy.deepcopy(model).cpu(), [x.cpu() for x in state_tensors(optimizer)]
    with pytest.raises(torch.OutOfMemoryError, match="GiB"):
        step(model, optimizer, too_many_rows()).item()
    assert_same_state(model, before, rtol=0, atol=0)
    if steps_before:
        assert all(now.cpu().equal(then) for now, then in zip(state_tensors(optimizer), moments, strict=True))
    losses = [step(model, optimizer, 4).item() for _ in range(8)]
    assert losses[-1] < losses[0]


def state_tensors(optimizer):
    return [x for state in optimizer.state.values() for x in state.values() if x.device.type == "tpu"]


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("reads", [False, True], ids=["silent", "reading"])
def test_training_goes_on_as_if_the_batch_had_been_skipped(reads, is_compiled):
    reference = Model()
    model = copy.deepcopy(reference).to("tpu")
    if is_compiled:
        model.compile(dynamic=False)
    ours, theirs = (OPTIMIZERS["momentum"](one.parameters()) for one in (model, reference))
    failures = 0
    for rows in (too_many_rows(), 4, 4, too_many_rows(), 4):
        try:
            loss = step(model, ours, rows)
            if reads:
                loss.item()
        except torch.OutOfMemoryError:
            failures += 1
        if rows == 4:
            step(reference, theirs, rows)
    assert failures == 2
    assert_same_state(model, reference, rtol=1e-4, atol=1e-4)


def test_the_error_comes_before_backward_returns_and_leaves_no_gradient():
    model = Model().to("tpu")
    loss = model(batch(too_many_rows(), "tpu"))
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    assert [weight.grad for weight in model.parameters()] == [None] * 3


def test_an_evaluation_that_does_not_fit_leaves_the_step_before_it():
    reference = Model()
    model = copy.deepcopy(reference).to("tpu")
    for one in (reference, model):
        step(one, OPTIMIZERS["sgd"](one.parameters()), 4)
    with pytest.raises(torch.OutOfMemoryError), torch.no_grad():
        model(batch(too_many_rows(), "tpu")).item()
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()), check_device=False)


def test_state_that_is_assigned_outside_training_keeps_its_value():
    model, state = Model().to("tpu").eval().requires_grad_(False), {"mean": torch.zeros((), device="tpu")}
    for rows in (too_many_rows(), 4, too_many_rows()):
        with contextlib.suppress(torch.OutOfMemoryError):
            state["mean"] = 0.5 * state["mean"] + model(batch(rows, "tpu"))
            state["mean"].item()
    assert state["mean"].item() == pytest.approx(model(batch(4, "tpu")).item())


def test_writes_from_before_the_step_are_kept():
    model = Model().to("tpu")
    with torch.no_grad():
        model.layers[0].weight.normal_().clamp_(min=5)
    with pytest.raises(torch.OutOfMemoryError):
        step(model, OPTIMIZERS["adamw"](model.parameters()), too_many_rows()).item()
    assert model.layers[0].weight.eq(5).all()


def test_gradients_of_the_failed_batch_count_for_nothing():
    reference = Model()
    model = copy.deepcopy(reference).to("tpu")
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            model(batch(too_many_rows(), "tpu")).backward() or torch.tpu.synchronize()
        model(batch(4, "tpu")).backward()
        reference(batch(4, "cpu")).backward()
    torch.testing.assert_close(model.layers[0].weight.grad.cpu(), reference.layers[0].weight.grad, rtol=1e-4, atol=1e-4)


def test_what_the_failed_forward_pass_built_is_whole():
    model = Model().to("tpu")
    loss = model(batch(too_many_rows(), "tpu"))
    mask = torch.ones(2, 2, device="tpu").triu_()
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward() or torch.tpu.synchronize()
    assert mask.tolist() == [[1, 1], [0, 1]]


def test_a_cache_keeps_its_contents_outside_training():
    model, cache, count = Model().to("tpu").eval(), torch.ones(3).to("tpu"), torch.zeros(1).to("tpu")
    with torch.no_grad():
        cache[1] = model(batch(too_many_rows(), "tpu")) + model(batch(too_many_rows() - 1, "tpu"))
        count += 1
    with pytest.raises(torch.OutOfMemoryError):
        torch.tpu.synchronize()
    assert (cache.tolist(), count.tolist()) == ([1, 1, 1], [1])


def test_accelerate_finds_a_batch_size():
    model = Model().to("tpu")
    optimizer = OPTIMIZERS["adamw"](model.parameters())

    @find_executable_batch_size(starting_batch_size=too_many_rows(), reduce_batch_size_fn=lambda: 4)
    def train(rows):
        return rows, step(model, optimizer, rows).isfinite().item()

    assert train() == (4, True)


def test_memory_that_the_host_refuses_costs_no_weights_either():
    run_python("""
        import resource, pytest, torch
        from tests.runtime.test_out_of_memory import Model, step
        model = Model().to("tpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step(model, optimizer, 4).item()
        before = model.layers[0].weight.cpu()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
        with pytest.raises(torch.OutOfMemoryError):
            step(model, optimizer, 12_000).item()
        assert model.layers[0].weight.cpu().equal(before)
        assert step(model, optimizer, 4).isfinite()
    """)
