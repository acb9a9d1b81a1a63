"""A zero that the compiler can see keeps its sign, which decides the sign of an infinity."""

import pytest
import torch

from tests.support import assert_matches_cpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8, torch.bool])
def test_dividing_by_a_tensor_of_zeros(dtype):
    def quotients(x):
        zeros = torch.zeros_like(x, dtype=dtype)
        return x / zeros, 2 / zeros, zeros.reciprocal().rsqrt(), 1 / (x * zeros), 1 / (zeros * -1.0)

    assert_matches_cpu(quotients, torch.tensor([1.0, -2.0, 3.0]))


def test_dividing_by_a_compiled_zero():
    def quotients(x):
        return x / 0, x / -0.0, 1 / (x * 0), 1 / (x * -0.0 + 0)

    x = torch.tensor([1.0, -2.0, 3.0])
    torch.testing.assert_close([y.cpu() for y in torch.compile(quotients)(x.to("tpu"))], list(quotients(x)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_angle_of_a_zero_that_follows_from_integers(dtype):
    def angles(x):
        zero, one = ((x > 0) ^ (x > 0)).to(dtype), ((x > 0) == (x > 0)).to(dtype)
        origin = torch.complex(zero, zero)
        real = [y.atan2(x) for y in (zero, -zero) for x in (zero, -zero)]
        return *real, origin.angle(), origin.log(), torch.complex(-one, zero).log1p(), origin.sqrt(), origin**2.5

    assert_matches_cpu(angles, torch.tensor([1.0, -2.0, 3.0]))
