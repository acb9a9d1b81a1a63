"""Work whose check fails on the device changes no tensor that existed before it."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import counted


def computed(*indices, device="tpu"):
    return torch.tensor(indices, dtype=torch.float32).to(device).long()


def on_both(loop):
    torch.testing.assert_close(loop("tpu"), loop("cpu"), check_device=False, rtol=1e-4, atol=1e-5)


def existing(tensor, device):
    """As a cache or a total is, once the first work has run."""
    result = tensor.to(device) + 0
    result.tolist()
    return result


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_one_nan_into_binary_cross_entropy_costs_that_batch(is_compiled):
    def train(device):
        torch.manual_seed(0)
        model = nn.Linear(4, 1).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)

        def loss_of(x):
            return F.binary_cross_entropy(model(x).sigmoid(), torch.ones(3, 1, device=device))

        loss_of = torch.compile(loss_of, backend="tpu") if is_compiled and device == "tpu" else loss_of
        for factor in (1, torch.nan, 2, 3):
            with contextlib.suppress(RuntimeError):
                optimizer.zero_grad()
                loss = loss_of(torch.full((3, 4), 1.0 * factor).to(device))
                loss.backward()
                optimizer.step()
                loss.item()
        return model.state_dict(), optimizer.state_dict()["state"]

    on_both(train)


def test_a_checked_step_is_still_one_launch_and_one_read():
    model = nn.Linear(4, 2).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        loss = F.binary_cross_entropy(model(torch.ones(3, 4).to("tpu")).sigmoid(), torch.ones(3, 2).to("tpu"))
        loss.backward()
        optimizer.step()
        loss.item()

    step(), step()
    with counted() as counts:
        step(), step(), step()
    assert (counts["programs"], counts["executions"], counts["host_reads"]) == (0, 3, 3)


WRITES = {
    "scatter": lambda cache, rows, x: cache.index_copy_(1, rows, x.expand(2, 2, 3)),
    "indexing": lambda cache, rows, x: cache.__setitem__((slice(None), rows), x),
    "slice": lambda cache, rows, x: cache[:, 1:3, :2].copy_(x[rows]),
    "whole": lambda cache, rows, x: cache.mul_(x[rows].sum()),
    "strided": lambda cache, rows, x: cache.transpose(0, 2)[1, ::2].add_(x[rows].sum()),
}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_cache_keeps_its_contents(write, is_compiled):
    def run(write, device, *indices):
        write(cache[device], computed(*indices, device=device), torch.arange(1.0, 4.0).to(device))

    def run_on_both(*indices):
        ours = torch.compile(write, backend="tpu") if is_compiled else write
        run(ours, "tpu", *indices)
        if indices[1] < 3:
            run(write, "cpu", *indices)

    cache = {device: existing(torch.arange(24.0).view(2, 4, 3), device) for device in ("cpu", "tpu")}
    run_on_both(0, 77)
    with pytest.raises(IndexError):
        cache["tpu"].tolist()
    assert cache["tpu"].tolist() == cache["cpu"].tolist()
    run_on_both(0, 2)
    assert cache["tpu"].tolist() == cache["cpu"].tolist()


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("is_scatter", [False, True], ids=["slice", "scatter"])
def test_a_conditional_write_of_a_few_rows_does_not_copy_the_cache(is_scatter, is_compiled):
    def step(cache, table, token, position):
        if is_scatter:
            cache.index_copy_(0, position, table[token].expand(1, 2, -1))
        else:
            cache[9] = table[token]
        return cache.index_select(0, position).sum()

    def extra_bytes(is_checked):
        cache, table = existing(torch.zeros(2048, 2, 256), "tpu"), existing(torch.ones(5, 256), "tpu")
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.max_memory_allocated()
        with torch.tpu.index_checks(is_checked):
            assert step(cache, table, computed(1), computed(9)).item() == 512
        return torch.tpu.max_memory_allocated() - before

    step = torch.compile(step, backend="tpu") if is_compiled else step
    assert extra_bytes(is_checked=True) - extra_bytes(is_checked=False) < 2**16


def test_outside_training_only_the_writes_that_it_feeds_are_dropped():
    table, total, count = (existing(x, "tpu") for x in (torch.arange(5.0), torch.zeros(1), torch.zeros(1)))
    for index in (1, 9, 3):
        total += table[computed(index)]
        count += 1
    with pytest.raises(IndexError):
        total.item()
    assert (total.item(), count.item()) == (4, 3)


def test_a_total_that_is_assigned_can_be_read_again():
    def add_up(device):
        table, total = existing(torch.arange(5.0), device), torch.zeros(1, device=device)
        for index in (9, 1, 9, 3):
            with contextlib.suppress(IndexError):
                total = total + table[computed(index, device=device)]
                total.item()
        return total

    on_both(add_up)


@pytest.mark.parametrize(
    "result_of",
    [lambda rows: F.one_hot(rows, 3), lambda rows: torch.zeros(3, device="tpu").index_add(0, rows, rows.float())],
    ids=["one_hot", "index_add"],
)
def test_a_result_that_was_built_in_place_stays_spoiled(result_of):
    result = result_of(computed(7))
    for _ in range(2):
        with pytest.raises((IndexError, RuntimeError)):
            result.tolist()


def test_a_checkpoint_that_is_loaded_after_a_bad_step_is_kept():
    model = nn.Embedding(5, 2).to("tpu")
    checkpoint = {"weight": torch.ones(5, 2)}
    model(computed(9)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.load_state_dict(checkpoint)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    assert model.weight.cpu().equal(checkpoint["weight"])


def test_a_functional_loop_keeps_its_weights():
    def train(device):
        weights = {"table": existing(torch.arange(10.0).view(5, 2), device)}
        for token in (1, 9, 2):
            with contextlib.suppress(IndexError):
                rows = computed(token, device=device)
                slopes, loss = torch.func.grad_and_value(lambda w, rows: w["table"][rows].square().sum())(weights, rows)
                weights = {name: weights[name] - 0.1 * slopes[name] for name in weights}
                loss.item()
        return weights

    on_both(train)


def test_a_deep_model_that_runs_as_blocks_keeps_its_weights():
    layers = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(24)]
    model = nn.Sequential(nn.Embedding(5, 8), *layers).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)

    def step(token):
        optimizer.zero_grad()
        loss = model(computed(token)).sum()
        loss.backward()
        optimizer.step()
        loss.item()

    with counted() as counts:
        step(1)
    assert counts["executions"] > 4
    before = copy.deepcopy(model).cpu().state_dict()
    with pytest.raises(IndexError):
        step(9)
    torch.testing.assert_close(model.state_dict(), before, check_device=False, rtol=0, atol=0)


def test_an_optimizer_that_counts_in_python_goes_back_too():
    class Counting(torch.optim.Optimizer):
        def step(self):
            self.state["steps"] = self.state.get("steps", 0) + 1
            for weight in self.param_groups[0]["params"]:
                weight.data.sub_(weight.grad / self.state["steps"])

    def train(device):
        table = torch.arange(5.0).to(device).requires_grad_()
        optimizer = Counting([table], {})
        for token in (1, 9, 2):
            with contextlib.suppress(IndexError):
                optimizer.zero_grad()
                loss = table[computed(token, device=device)].square().sum()
                loss.backward()
                optimizer.step()
                loss.item()
        return table.detach(), optimizer.state["steps"]

    on_both(train)
