"""Reductions, scans and sorts, at the values that PyTorch's own samples leave out."""

import math

import pytest
import torch

from tests.support import assert_matches_cpu, counted

NAN, INF = math.nan, math.inf
EXACT = {"rtol": 0, "atol": 0}
AWKWARD = torch.tensor([[1, NAN, 3, -NAN, 0], [2, 2, -INF, INF, INF], [-0.0, 0, -0.0, -1, -1], [-INF] * 5])
BEYOND_FLOAT64 = torch.tensor([2**62 + 1, 2**62, -(2**63), 2**62 + 3, 1])

ORDER_OPS = {
    "max": lambda x: (x.max(-1), x.amax(-1), x.max(), x.argmax()),
    "min": lambda x: (x.min(-1), x.amin(-1), x.min(), x.argmin()),
    "running": lambda x: (x.cummax(-1), x.cummin(-1), x.cumsum(-1)),
    "sort": lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True)),
    "topk": lambda x: (x.topk(3).values, x.topk(3, largest=False).values),
    "ranks": lambda x: (x.kthvalue(4).values, x.median(-1).values, x.nanmedian(-1).values, x.median(), x.nanmedian()),
}


@pytest.mark.parametrize("x", [AWKWARD, AWKWARD.bfloat16(), BEYOND_FLOAT64], ids=lambda x: str(x.dtype))
@pytest.mark.parametrize("name", ORDER_OPS)
def test_order_of_nans_infinities_ties_and_large_integers(name, x):
    assert_matches_cpu(ORDER_OPS[name], x, **EXACT)


def test_nan_survives_a_long_reduction_and_scan():
    x = torch.linspace(0, 1, 3000).index_fill(0, torch.tensor([1234]), NAN)
    assert_matches_cpu(lambda x: (x.max(), x.argmin(), x.cummax(0), x.norm(INF)), x)


def test_every_place_counts_in_a_large_maximum():
    assert_matches_cpu(lambda x: (x.amax(0), (-x).amin(1)), torch.eye(131), **EXACT)


def test_search_in_long_rows():
    assert_matches_cpu(torch.searchsorted, torch.arange(200.0).view(2, 100), torch.linspace(-5, 205, 40).view(2, 20))


def test_mean_of_ones_is_one():
    assert_matches_cpu(lambda x: [x[:n].mean() for n in (41, 47, 55, 61)], torch.ones(61), **EXACT)


def test_narrow_floats_are_summed_wide():
    assert_matches_cpu(lambda x: (x.sum(), x.mean(), x.cumsum(0), x.norm(), x.var()), torch.ones(4096).bfloat16())


def test_variance_of_equal_elements_is_zero():
    assert torch.full((7,), 0.1).to("tpu").std().item() == 0


def test_variance_survives_a_large_mean():
    x = torch.arange(100.0) / 7 + 1e6
    torch.testing.assert_close(x.to("tpu").var().cpu(), x.double().var().float())


def test_norm_of_one_element_does_not_overflow():
    assert_matches_cpu(lambda x: torch.linalg.vector_norm(x, dim=1), torch.tensor([[1e30], [-1e-30]]), **EXACT)


def test_logcumsumexp_of_infinities():
    assert_matches_cpu(lambda x: x.logcumsumexp(1), AWKWARD)


def test_long_scans():
    x = torch.arange(300_000) % 7 - 3
    assert_matches_cpu(lambda x: (x.cumsum(0), (x > 0).cumsum(0), x.cummin(0)), x)
    assert_matches_cpu(lambda x: x.logcumsumexp(0), x.double())


def test_mode_takes_the_smallest_value_at_its_last_place():
    assert_matches_cpu(torch.mode, torch.tensor([[3, 1, 3, 1, 2], [0, 5, 5, 5, 0], [0, 0, 1, 2, 3]]))


@pytest.mark.parametrize("copies", [1, 7])
def test_search_agrees_on_nans_and_ties(copies):
    sequence = torch.tensor([-INF, 0, 0, 1, 2, 2, 2, INF, NAN]).repeat_interleave(copies)
    assert_matches_cpu(lambda s, x: [torch.searchsorted(s, x, right=r) for r in (False, True)], sequence, AWKWARD)


def test_histograms_put_edges_in_the_cpus_bins():
    x = torch.cat([torch.arange(-2.0, 52), torch.tensor([NAN, INF])])
    assert_matches_cpu(lambda x: (x.histc(10, 0, 50), x[:-2].histc(53), x[:-2].histogram(5, range=(0, 50))), x)


def test_a_new_number_compiles_nothing():
    x = torch.arange(24.0).view(4, 6).to("tpu")

    def run(k):
        return (x.kthvalue(k).values + x.renorm(2, 0, k / 7).sum(1) + x.histc(4, 0, k)).cpu()

    run(2)
    with counted() as counts:
        run(5)
    assert counts["programs"] == 0


def test_assert_async_raises_at_the_next_read():
    x = torch.ones(2).to("tpu")
    torch._assert_async(x.sum() == 2, "never")
    torch._assert_async(x.sum() == 3, "the sum is off")
    with pytest.raises(RuntimeError, match="the sum is off"):
        x.sum().item()
    assert x.sum().item() == 2


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("bins, low, high", [(8, 0, 7), (4, -2, 6), (3, 0, 0), (1, 5, 5)])
def test_histc_counts_integers_as_cuda_does(dtype, bins, low, high):
    x = torch.randint(-3, 10, (100,), dtype=dtype)
    expected = torch.histc(x.double(), bins, low, high).to(dtype)
    torch.testing.assert_close(torch.histc(x.to("tpu"), bins, low, high).cpu(), expected)


@pytest.mark.parametrize(("kernel", "stride", "padding"), [((3, 2), None, 1), (2, None, 1), (3, 2, 0)])
def test_a_max_pools_gradient_goes_to_the_first_of_equals(kernel, stride, padding):
    x = torch.randint(3, (1, 50, 6, 6)).float()
    assert_matches_cpu(lambda x: torch.nn.functional.max_pool2d(x, kernel, stride, padding), x, grad=True)
