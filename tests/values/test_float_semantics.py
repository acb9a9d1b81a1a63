"""Fusing may change last bits, and nothing else: ops apply in the order written, and each rounds its result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import while_loop

from tests.support import assert_matches_cpu

EXTREMES = torch.tensor([0.0, 1.0, -1.0, 3.0, 1e-25, 1e25, -1e25, 100.0, -200.0, 1e30, math.inf, -math.inf, math.nan])

# One for each rewrite of XLA's algebraic simplifier that would make or hide a NaN or an infinity.
FORMULAS = {
    "a / b / b": lambda a, b: a / b / b,
    "a / (b / a)": lambda a, b: a / (b / a),
    "(a / b) / (b / a)": lambda a, b: (a / b) / (b / a),
    "a / exp(b)": lambda a, b: a / b.exp(),
    "a / sqrt(b)": lambda a, b: a / b.sqrt(),
    "a / rsqrt(b)": lambda a, b: a / b.rsqrt(),
    "a / b ** a": lambda a, b: a / b.abs() ** a,
    "exp(a) * exp(b)": lambda a, b: a.exp() * b.exp(),
    "exp(a) / exp(b)": lambda a, b: a.exp() / b.exp(),
    "exp(a) ** b": lambda a, b: a.exp() ** b,
    "log(exp(a))": lambda a, b: a.exp().log(),
    "log(a ** b)": lambda a, b: (a**b).log(),
    "log(sqrt(a))": lambda a, b: a.sqrt().log(),
    "sqrt(a * a)": lambda a, b: (a * a).sqrt(),
    "rsqrt(1 / a)": lambda a, b: a.reciprocal().rsqrt(),
    "a * mask": lambda a, b: a * (b > 0),
    "mask / a": lambda a, b: (b > 0) / a,
    "abs(a) >= 0": lambda a, b: a.abs() >= 0,
    "a * a >= 0": lambda a, b: a * a >= 0,
    "a * 0": lambda a, b: a * 0,
    "a - a": lambda a, b: a - a,
    "a * a - b * b": lambda a, b: a * a - b * b,
    "a * 1e20 * 1e-20": lambda a, b: a * 1e20 * 1e-20,
    "1 - a + 1e-8": lambda a, b: (1 - a + 1e-8).log(),
    "rsqrt(|a|) * rsqrt(|a|) / b": lambda a, b: a.abs().rsqrt() * a.abs().rsqrt() / b,
    "sum(a * b, -a * b)": lambda a, b: (torch.stack([a, -a]) * b).sum(0),
    "-(a * b).T + b": lambda a, b: -(a * 1e20).T + b,
    "pad(a * a) - b": lambda a, b: F.pad((a * a)[1:], (0, 0, 1, 0)) - b,
    "a + big - big": lambda a, b: a + 1e9 - 1e9,
}


def on_every_formula(a, b):
    return {name: formula(a, b) for name, formula in FORMULAS.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_no_algebra_changes_the_class_of_a_result(dtype, is_compiled):
    def run(a, b):
        return (torch.compile(on_every_formula) if is_compiled and a.device.type == "tpu" else on_every_formula)(a, b)

    a, b = torch.meshgrid(EXTREMES.to(dtype), EXTREMES.to(dtype), indexing="ij")
    assert_matches_cpu(run, a.contiguous(), b.contiguous())


@pytest.mark.parametrize("divisor", [3, 7, 41, 49, 0.1])
def test_a_compiled_division_stays_a_division(divisor):
    def divide(x):
        return x / divisor

    x = torch.arange(2000.0) * divisor
    assert torch.compile(divide, dynamic=False)(x.to("tpu")).cpu().equal(divide(x))


def test_so_does_one_by_a_broadcast_tensor():
    """Some commits of XLA multiply by the reciprocal there, if the divisor has no other reader."""
    x = torch.arange(1.0, 2000)[:, None]
    assert_matches_cpu(torch.div, x * torch.tensor([1, 3, 41]), x, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_product_has_one_value_for_all_its_readers(dtype):
    def run(x, same):
        y = x * 0.37
        return (y - y.amin(-1, keepdim=True)).amin(-1), x * x - same * same, (y * 1e10).softmax(-1).amax(-1)

    x = torch.randn(64, 33, dtype=dtype)
    assert_matches_cpu(run, x, x.clone(), rtol=0, atol=0)


def test_a_multiply_add_within_one_op_has_one_value_too():
    """Such a product may be contracted, but not if it is shared, or is computed once for a whole row."""

    def run(x, y, z):
        sums = [
            x.add(y, alpha=0.37),
            z.add(y, alpha=0.37),
            x.lerp(z, 0.37),
            x.addcmul(z, z),
            x.sub(y[:, :1], alpha=0.37),
        ]
        least = [(one - one.amin(-1, keepdim=True)).amin(-1) for one in sums]
        return sums, least, [one - sums[0] for one in sums]

    for function in (run, torch.compile(run)):
        sums, least, differences = function(*torch.randn(3, 64, 33).to("tpu"))
        assert not any(one.any() for one in least)
        for one, difference in zip(sums, differences, strict=True):
            assert difference.cpu().equal(one.cpu() - sums[0].cpu())


def test_a_sum_of_repeats_is_rounded_before_it_is_added_to():
    def run(x):
        return x.expand(64, 3).sum(1) - x[:, 0] * 3, (x * 0.37).expand(64, 3).amax(1) - x[:, 0] * 0.37

    assert_matches_cpu(run, torch.randn(64, 1), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1, 200])
def test_so_it_has_in_narrow_floats(dtype, size):
    def run(x):
        y = x.sqrt().square()
        return y, 1 - y

    y, difference = (result.cpu() for result in run((3686 + 2 * torch.arange(size)).to(dtype).to("tpu")))
    assert difference.equal(1 - y)


def test_so_it_has_in_a_small_loop_on_the_device():
    def run(*state):
        return while_loop(lambda turn, a, b: turn < 1, lambda turn, a, b: (turn + 1, a * a - b * b, b / 41), state)

    x = torch.randn(8)
    _, difference, quotient = torch.compile(run, fullgraph=True)(torch.tensor(0).to("tpu"), x.to("tpu"), x.to("tpu"))
    assert not difference.any()
    assert quotient.cpu().equal(x / 41)


def test_a_sum_is_not_moved_into_an_indexed_one():
    def run(x, index, update, small):
        return x.index_add(0, index, update) + small, x.index_add(0, index, update * 1) + small.index_add(0, index, x)

    x = torch.full((4, 3), 1e9)
    assert_matches_cpu(run, x, torch.tensor([2, 0, 3, 1]), -x, torch.ones(4, 3))


def test_attention_survives_masked_rows_and_huge_scores():
    def run(x, hidden):
        scores = (x @ x.mT).masked_fill(hidden, torch.finfo().min) * 48**-0.5
        return scores.softmax(-1), F.scaled_dot_product_attention(x * 1e5, x * 1e5, x)

    assert_matches_cpu(run, torch.randn(1, 2, 16, 24), (torch.arange(16) == 1)[:, None])


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-40), (torch.bfloat16, 1e-39), (torch.float64, 1e-310)])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_subnormal_number_still_guards(dtype, tiny, is_compiled):
    def guarded(p):
        floors = p + tiny, p.clamp(min=tiny), p.clamp_min(tiny), -(-p - tiny), torch.where(p > 0, p, tiny)
        return [floor.log().isfinite() for floor in floors], p < tiny, (p / (p + tiny)).isfinite()

    def run(p):
        return (torch.compile(guarded, dynamic=False) if is_compiled and p.device.type == "tpu" else guarded)(p)

    assert_matches_cpu(run, torch.tensor([0.0, 0.5], dtype=dtype))


def test_a_subnormal_factor_scales_a_large_number():
    assert_matches_cpu(lambda x: (x * 1e-40, x.reciprocal() / 1e-40), torch.tensor([1e30, -1e20]), rtol=1e-6, atol=0)


SATURATING = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "erf": torch.erf,
    "erfc": torch.erfc,
    "ndtr": torch.special.ndtr,
    "log_ndtr": torch.special.log_ndtr,
    "expm1": torch.expm1,
    "atan": torch.atan,
    "gelu": F.gelu,
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "elu": F.elu,
    "softplus": F.softplus,
    "softsign": F.softsign,
    "logsigmoid": F.logsigmoid,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("function", SATURATING.values(), ids=SATURATING)
def test_a_function_reaches_its_limits(function, dtype):
    """Scaled by the argument, so that what is left of a tail would show as it does in gelu."""
    far = torch.tensor([800, 3e3, 1e6, 1e9], dtype=dtype)
    x = torch.cat([far, -far])
    limits = function(x).round()
    is_limit = function(x) == limits
    assert_matches_cpu(lambda x: torch.where(is_limit.to(x.device), (function(x) - limits.to(x.device)) * x, 0), x)
    if function is not torch.special.log_ndtr:
        assert_matches_cpu(function, x, grad=True)
