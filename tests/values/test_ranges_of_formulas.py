"""An op of several steps is right wherever its result is in range, however large or small the steps are."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_cpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deviation_is_finite_where_its_square_is_not(dtype):
    x = (torch.randn(7, 9) * torch.tensor([1e-30, 1e-25, 1e-10, 1, 1e15, 1e25, 1e36])[:, None]).to(dtype)
    rtol = 4 * torch.finfo(dtype).eps
    assert_matches_cpu(lambda x: (x.std(1), x.std(1, keepdim=True), x.var(1)[2:]), x, rtol=rtol, atol=0)


def test_a_variance_is_finite_where_the_sum_of_squares_is_not():
    assert_matches_cpu(torch.var, torch.randn(1000) * 5e18)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 89.4), (torch.float64, 710.4)])
@pytest.mark.parametrize("name", ["sinh", "cosh"])
def test_hyperbolic_functions_keep_their_precision_up_to_the_overflow(name, dtype, limit):
    ramp = torch.linspace(-1, 1, 401, dtype=dtype)
    x = torch.cat([ramp * limit, ramp * 2, ramp * 1e-20, torch.tensor([math.inf, -math.inf, math.nan])])
    expected = torch.tensor([getattr(math, name)(value) for value in x.tolist()], dtype=dtype)
    actual = getattr(torch, name)(x.to("tpu")).cpu()
    torch.testing.assert_close(actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("function", [torch.log1p, torch.atanh])
def test_logarithms_near_one_have_the_precision_of_float64(function):
    x = torch.linspace(-1.1, 1.1, 1101, dtype=torch.float64)
    assert_matches_cpu(function, x, rtol=4 * torch.finfo(x.dtype).eps, atol=0)


def test_silu_is_not_zero_where_only_its_gate_is_subnormal():
    assert_matches_cpu(F.silu, torch.linspace(-88.5, -80, 64), rtol=1e-6, atol=0)


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "group": lambda x: F.group_norm(x, 1),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "instance": F.instance_norm,
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_elements_are_normalised_to_zero(name, dtype):
    for value in (0.1, 3.7, 10001.7):
        assert not NORMS[name](torch.full((3, 2, 1367), value, dtype=dtype).to("tpu")).cpu().any()
