"""Each op after each other gives the same bits in one program as in two.

The other tests know the rewrites of one release of XLA. This one knows none, so it finds those that a later one adds.
"""

import itertools
import math

import pytest
import torch

EDGES = [0.0, -0.0, 1.0, -1.0, 3.0, 0.1, 41.0, 1e-25, 1e25, -1e25, 100.0, -200.0, 3e38, math.inf, -math.inf, math.nan]
PAIRS_PER_PROGRAM = 64

UNARY = ["-x", "x.abs()", "x.exp()", "x.log()", "x.sqrt()", "x.rsqrt()", "x.reciprocal()", "x * x", "x.tanh()"]
UNARY += ["x.log1p()", "x.expm1()", "x.sign()", "x.floor()", "x.half().to(x.dtype)", "(x >= 0).to(x.dtype)"]
BINARY = ["x + {}", "x - {}", "{} - x", "x * {}", "x / {}", "{} / x", "x ** {}", "x.maximum({})", "x.where(x < {}, -x)"]
BINARY += ["(x <= {}).to(x.dtype)", "(x == {}).to(x.dtype)"]
# Under torch.compile a number is a constant.
WITH_CONSTANTS = ["x + 1e9", "1 - x", "x * 1e20", "x * 0", "x / 41", "3 / x", "x ** 2", "x ** 0.5", "x.clamp(min=0)"]

# The first op takes a as its x. The second takes that result, and reads a or b again or else c.
FAMILIES = {
    "eager": (UNARY + [op.format("b") for op in BINARY], UNARY + [op.format(name) for op in BINARY for name in "abc"]),
    "compiled": (WITH_CONSTANTS + UNARY[:8], WITH_CONSTANTS),
}


def function_of(op):
    return eval(f"lambda x, a, b, c: {op}")


def fused(pairs, inputs):
    return [second(first(a, a, b, c), a, b, c) for (first, second), (a, b, c) in zip(pairs, inputs, strict=True)]


def same_bits(actual, expected):
    return torch.where(
        expected.isnan(), actual.isnan(), (actual == expected) & (actual.signbit() == expected.signbit())
    )


@pytest.mark.xla
@pytest.mark.parametrize(
    ("family", "dtype"), [("eager", torch.float32), ("eager", torch.bfloat16), ("compiled", torch.float32)], ids=str
)
def test_fusing_two_ops_changes_no_bit(family, dtype):
    edges = torch.cartesian_prod(*[torch.tensor(EDGES)] * 3)
    a, b, c = torch.cat([edges, torch.randn(1024, 3) * 3]).to(dtype).T.contiguous()
    prepare = torch.compile if family == "compiled" else lambda function: function

    def sent(*tensors):
        """Each pair gets buffers of its own, since XLA rewrites some ops only where they have one reader."""
        return [tensor.to("tpu") for tensor in tensors]

    functions = {op: function_of(op) for op in itertools.chain(*FAMILIES[family])}
    alone = {op: prepare(function) for op, function in functions.items()}
    halfway = {op: alone[op](*sent(a, a, b, c)).cpu() for op in FAMILIES[family][0]}
    pairs, faults = list(itertools.product(*FAMILIES[family])), []
    for start in range(0, len(pairs), PAIRS_PER_PROGRAM):
        some = pairs[start : start + PAIRS_PER_PROGRAM]
        results = prepare(fused)([tuple(map(functions.get, pair)) for pair in some], [sent(a, b, c) for _ in some])
        for (first, second), actual in zip(some, [result.cpu() for result in results], strict=True):
            expected = alone[second](*sent(halfway[first], a, b, c)).cpu()
            if wrong := (~same_bits(actual, expected)).nonzero().flatten().tolist():
                values = [tensor[wrong[0]].item() for tensor in (a, b, c, actual, expected)]
                faults.append(f"{first}, then {second}: {len(wrong)} differ, as at a, b, c, fused, apart = {values}")
    assert not faults, "\n".join(faults)
