"""Edge values, errors and program reuse of the pointwise ops. OpInfo covers their ordinary values."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_cpu

EDGES = torch.tensor([0.0, -0.0, 0.1, -0.5, 1, -1, 2.5, -7, 1e-20, 1e20, math.inf, -math.inf, math.nan])
INTEGERS = torch.tensor([1, -1, 2, -2, 3, -7, 12, 63, 64, 65, 100, 2**62 + 1, 1 - 2**63])


@pytest.mark.parametrize(
    "name", ["sign", "trunc", "frac", "round", "angle", "signbit", "nan_to_num", "frexp", "relu", "logit", "exp2"]
)
def test_unary_ops_at_edge_values(name):
    # From 2.16 on the CPU gives π as the angle of -0.0. See docs/differences.md.
    edges = EDGES + 0 if name == "angle" and torch.__version__ >= "2.16" else EDGES
    assert_matches_cpu(getattr(torch, name), edges)


@pytest.mark.parametrize(
    "name", ["maximum", "fmin", "hypot", "copysign", "nextafter", "logaddexp", "xlogy", "heaviside", "pow", "atan2"]
)
def test_binary_ops_at_edge_values(name):
    assert_matches_cpu(getattr(torch, name), EDGES[:, None], EDGES)


@pytest.mark.parametrize(
    "name", ["floor_divide", "remainder", "fmod", "pow", "gcd", "lcm", "bitwise_left_shift", "bitwise_right_shift"]
)
def test_integer_ops_are_exact_to_64_bits(name):
    assert_matches_cpu(getattr(torch, name), INTEGERS[:, None], INTEGERS)


def test_floor_division_of_floats_is_pythons():
    assert_matches_cpu(torch.floor_divide, torch.tensor([1.0, -1, 0, 6, 5]), torch.tensor([0.1, 0.1, -3, 0, -math.inf]))


@pytest.mark.parametrize("base, logarithm", [(2.0, torch.log2), (10.0, torch.log10)])
def test_logarithms_are_exact_at_powers_of_their_base(base, logarithm):
    exponents = torch.arange(-30.0, 31)
    assert torch.equal(logarithm((base ** exponents.double()).float().to("tpu")).cpu(), exponents)


def test_frexp_splits_subnormal_numbers():
    assert_matches_cpu(torch.frexp, torch.tensor([1e-45, -3e-40]))


def test_ldexp_reaches_results_whose_power_of_two_overflows():
    assert_matches_cpu(torch.ldexp, torch.tensor([1e-30, 1e30, 0]), torch.tensor([200, -130, 5000]))


def test_a_number_keeps_its_precision_beside_float16():
    assert_matches_cpu(lambda x: (x * 1e5, x / 1e-6), torch.tensor([1e-3, 0.02], dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_number_is_rounded_before_it_is_compared(dtype):
    assert_matches_cpu(lambda x: (x == 0.1, x > 0.1, x < 0.1), torch.tensor([0.1], dtype=dtype))


def test_isin_searches_many_candidates():
    candidates = torch.cat([torch.arange(0.0, 300, 3), torch.tensor([math.nan] * 150)])
    assert_matches_cpu(torch.isin, torch.cat([torch.arange(-5.0, 310), EDGES]), candidates)


def test_integer_division_by_zero_raises():
    x = torch.tensor([1, 0], device="tpu")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x // 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        (x % x).cpu()


@pytest.mark.parametrize(
    "op, message",
    [
        (lambda x: x.half().masked_fill(x > 0, -1e9), "without overflow"),
        (lambda x: x.masked_fill(x, 0), "boolean masks"),
        (lambda x: x.long() ** -1, "negative integer powers"),
        (lambda x: 1 - x.bool(), "Subtraction"),
        (lambda x: torch._foreach_add([x.long()], [x.long()], alpha=0.5), "alpha must not be a floating"),
        (lambda x: torch._foreach_add([x], [x, x]), "same number of tensors"),
        (lambda x: torch._foreach_mul_([x.long()], 0.5), "can't be cast"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_bad_arguments_raise_as_on_the_cpu(op, message, device):
    with pytest.raises(RuntimeError, match=message):
        op(torch.ones(2, device=device))


def test_new_numbers_compile_nothing():
    x = torch.linspace(0.5, 2, 8).to("tpu")

    def run(n):
        y = torch.addcmul(n - x, x, x, value=n).add(x, alpha=n).lerp(x**n, n).clamp(max=n)
        return F.leaky_relu(y.masked_fill(y > n, n) / n, n).cpu()

    run(0.1)
    torch.tpu.reset_stats()
    run(0.2)
    assert torch.tpu.stats()["compilations"] == 0


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_conversion_to_float8_overflows_as_on_the_cpu(dtype):
    x = torch.cat([EDGES, torch.tensor([440, 470, -500, 6e4, 1e6])])
    # The CPU of older versions gives NaN, and the device saturates under all of them.
    cpu_gives_nan = dtype == torch.float8_e4m3fn and torch.__version__ < "2.13"
    assert_matches_cpu(lambda x: (x.clamp(-448, 448) if cpu_gives_nan and x.is_cpu else x).to(dtype).float(), x)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T[1:], torch.conj, lambda x: x.real[:1].expand(3, 4)])
def test_conjugating_in_place(view):
    assert_matches_cpu(lambda x: (view(x).conj_physical_(), x * 2), torch.randn(3, 4, dtype=torch.complex64))
