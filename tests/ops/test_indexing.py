"""Indexing: its values, what it reads on the host, and indices that are out of range."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import assert_matches_cpu, counted, run_python

X = torch.arange(24.0).view(2, 3, 4)
MASK = torch.tensor([[True, False, True], [False, True, True]])


@st.composite
def subscripts(draw):
    """What may stand between the brackets of X: slices, new axes, integer tensors and at most one mask."""
    items, axis = [], 0
    while axis < X.dim():
        kinds = ["all", "rest", "new", "vector", "column"]
        has_mask = any(isinstance(item, torch.Tensor) and item.dtype == torch.bool for item in items)
        kind = draw(st.sampled_from(kinds if has_mask else [*kinds, "mask"]))
        if kind == "mask":
            sizes = X.shape[axis : axis + draw(st.integers(1, 2))]
            chosen = draw(st.permutations(range(sizes.numel())))[:2]
            items.append(torch.isin(torch.arange(sizes.numel()), torch.tensor(chosen)).view(sizes))
            axis += len(sizes)
        elif kind in ("vector", "column"):
            pair = torch.tensor([draw(st.integers(-X.size(axis), X.size(axis) - 1)) for _ in range(2)])
            items.append(pair if kind == "vector" else pair[:, None])
            axis += 1
        else:
            items.append({"all": slice(None), "rest": slice(1, None), "new": None}[kind])
            axis += kind != "new"
    return tuple(items)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(subscripts())
def test_any_subscripts_read_write_and_differentiate(index):
    def read_and_write(x, index):
        written = x.clone()
        written[index] = x[index] * 2
        filled = x.detach().clone()
        filled[index] = -1
        return x[index], written, filled

    assert_matches_cpu(read_and_write, X, index, grad=True)


WRITES_UNDER_A_MASK = {
    "number": lambda x, mask: x.index_put((mask,), torch.tensor(5.0)),
    "row": lambda x, mask: x.index_put((mask,), x[0, 0], accumulate=True),
    "rows": lambda x, mask: x.index_put((mask,), x.view(6, 4)[2:]),
    "masked_scatter": lambda x, mask: x.masked_scatter(mask[..., None], x.flatten()[4:]),
}


@pytest.mark.parametrize("name", WRITES_UNDER_A_MASK)
def test_write_under_a_mask_reads_nothing(name):
    write = WRITES_UNDER_A_MASK[name]
    assert_matches_cpu(write, X, MASK, grad=True)
    x, mask = X.to("tpu"), MASK.to("tpu")
    with counted() as counts:
        write(x, mask)
    assert counts["host_reads"] == 0


def test_values_that_do_not_fit_a_mask_raise_and_change_nothing():
    x = X.to("tpu")
    with pytest.raises(RuntimeError, match="does not select 3 elements"):
        x[MASK.to("tpu")] = torch.zeros(3, 4, device="tpu")
    # The host does not know a mask that the device computes.
    x[MASK.float().to("tpu") > 0] = torch.zeros(3, 4, device="tpu")
    with pytest.raises(RuntimeError, match="does not select 3 elements"):
        x.cpu()
    assert torch.equal(x.cpu(), X)


@pytest.mark.parametrize("op", [torch.nonzero, torch.unique, lambda x: x[x > 4], lambda x: x.masked_select(x > 4)])
def test_a_size_that_depends_on_data_is_all_that_is_read(op):
    # Floats, since the host itself can answer for the integers that it sent.
    x = (torch.arange(1000.0) % 9).to("tpu")
    with counted() as counts:
        op(x)
    assert counts["host_reads"] == 1
    assert counts["bytes_to_host"] <= 8


def test_a_write_at_one_position_is_no_scatter(tmp_path):
    code = """
        import torch
        cache = torch.zeros(2, 8, 4).to("tpu")
        for position in (3, 5):
            at = torch.tensor([position]).to("tpu")
            cache.index_copy_(1, at, torch.ones(2, 1, 4).to("tpu"))
            cache[:, at - 4] = 2.0
            last = cache.cpu()
        assert last[0, :, 0].tolist() == [0, 2, 0, 1, 0, 1, 0, 2]
    """
    run_python(code, TORCH_TPU_DUMP=str(tmp_path), TORCH_TPU_CACHE_DIR=str(tmp_path / "cache"))
    programs = "".join(path.read_text() for path in tmp_path.glob("*.mlir"))
    assert "dynamic_update_slice" in programs
    assert "stablehlo.scatter" not in programs


OUT_OF_RANGE = {
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1),
    "take": lambda x, i: x.take(i),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
}


@pytest.mark.parametrize("index", [12, -13, 2**32])
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_raises_at_its_op_or_if_computed_at_the_read(name, index):
    x = X[0].to("tpu")
    with pytest.raises(IndexError, match=rf"{name}.*index {index} is out of bounds"):
        OUT_OF_RANGE[name](x, torch.tensor([index]).to("tpu"))
    result = OUT_OF_RANGE[name](x, torch.tensor([float(index)]).to("tpu").long())
    with pytest.raises(IndexError, match=rf"{name}.*index {index} is out of bounds"):
        result.cpu()
    assert torch.equal(x.cpu(), X[0])


@pytest.mark.parametrize("sizes", [(2, 2, 1), (1, 2, 1), (2, 1, 1), (1, 1, 1), (1, 2, 4)])
def test_expanded_index(sizes):
    def gather_and_scatter(x, index):
        index = index.expand(2, 2, 4)
        return x.gather(1, index), x.scatter_add(1, index, x[:, 1:]), x.scatter_reduce(1, index, x[:, 1:], "mean")

    assert_matches_cpu(gather_and_scatter, X, (torch.arange(math.prod(sizes)).view(sizes) + 2) % 3, grad=True)


def test_unique_keeps_every_nan_and_orders_rows():
    assert_matches_cpu(lambda x: x.unique(return_counts=True), torch.tensor([math.nan, 1, 0, math.nan, 1]))
    rows = torch.tensor([[1, 0, 2], [0, 9, 9], [1, 0, 1], [0, 9, 9], [1, 0, 2]])
    assert_matches_cpu(lambda x: x.unique(dim=0, return_inverse=True, return_counts=True), rows)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_with_empty_bags_padding_and_ties(mode):
    def bags(weight, indices, offsets):
        return F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=1)

    weight = torch.tensor([[1.0, -2], [9, 9], [1, -3], [-4, -2]])
    assert_matches_cpu(bags, weight, torch.tensor([2, 0, 1, 1, 3, 0, 3]), torch.tensor([0, 0, 3, 4, 7]), grad=True)


def test_bad_offsets_and_repeats_raise():
    weight, indices = X[0].to("tpu"), torch.tensor([0, 1, 2]).to("tpu")
    with pytest.raises(RuntimeError, match="offsets must rise"):
        F.embedding_bag(indices, weight, torch.tensor([0, 4]).to("tpu")).cpu()
    with pytest.raises(RuntimeError, match="do not add up to 5"):
        weight.repeat_interleave(indices, dim=0, output_size=5).cpu()
    with pytest.raises(RuntimeError, match="negative, but one is -1"):
        torch.repeat_interleave(indices - 1)


def test_a_narrow_scatter_keeps_its_small_terms():
    def count(total, index, ones):
        return total.scatter_add(0, index, ones), total.scatter_reduce(0, index, ones, "sum")

    ones = torch.ones(1000, dtype=torch.bfloat16)
    assert_matches_cpu(count, ones[:2], torch.zeros(1000, dtype=torch.long), ones)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 7}, {"scale_grad_by_freq": True}])
def test_a_large_bfloat16_tables_gradient_is_summed_wide_and_rounded_once(options):
    for length in (300, 310, 290, 305):
        tokens = torch.randint(4, (2, length)) * torch.randint(2, (2, length)) * 7 + 999 * (torch.arange(length) % 3)
        grad = torch.randint(-99, 99, (2, length, 8)).bfloat16()

        def gradient(device, dtype, tokens=tokens, grad=grad):
            table = torch.zeros(5000, 8, dtype=dtype, device=device, requires_grad=True)
            torch.nn.functional.embedding(tokens.to(device), table, **options).backward(grad.to(device, dtype))
            return table.grad.cpu()

        actual, exact = gradient("tpu", torch.bfloat16).double(), gradient("cpu", torch.float64)
        torch.testing.assert_close(actual, exact, rtol=2**-8, atol=1e-9)
