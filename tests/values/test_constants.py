"""Under torch.compile a number is a constant of the program, and what XLA folds from constants is the CPU's result."""

import itertools
import operator

import pytest
import torch

from tests.support import assert_matches_cpu

OPS = [
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv),
    *(torch.fmod, torch.maximum, torch.minimum, torch.logical_xor),
    lambda a, b: a.abs() * b.sign(),
    lambda a, b: a.clamp(-b, b),
    lambda a, b: (a.bool(), (a < b).to(a.dtype), a.long(), a.double(), a.long().to(torch.uint8)),
]


def compiled_on_the_device(function):
    return lambda x: (torch.compile(function, dynamic=False) if x.device.type == "tpu" else function)(x)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float32], ids=str)
def test_ops_on_constants_of_either_sign(dtype):
    def folded(x):
        numbers = [x.new_full((), number) for number in (-7, -2, 4)]
        return [op(a, b) for a, b in itertools.permutations(numbers, 2) for op in OPS]

    assert_matches_cpu(compiled_on_the_device(folded), torch.zeros((), dtype=dtype))


@pytest.mark.parametrize("size", [1, 5])
def test_negative_divisors_and_diagonals(size):
    def with_negatives(x):
        return x % -3, x // -3, x.tril(-2), x.triu(-1)

    assert_matches_cpu(compiled_on_the_device(with_negatives), torch.arange(size * size).view(size, size) + 2)
