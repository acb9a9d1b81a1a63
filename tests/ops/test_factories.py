"""Factories, and ops that only move elements."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_cpu, counted

FACTORIES = {
    "large start": lambda device: torch.arange(2**62 + 1, 2**62 + 8, 3, device=device),
    "beyond float32's integers": lambda device: torch.arange(2**24 - 3, 2**24 + 9, dtype=torch.float32, device=device),
    "through zero": lambda device: torch.arange(-1000, 1000, 0.1, device=device),
    "downward": lambda device: torch.arange(5, -5, -3, dtype=torch.int8, device=device),
    "long bfloat16": lambda device: torch.arange(1000, dtype=torch.bfloat16, device=device)[:256],
    "integer linspace": lambda device: torch.linspace(0, 999, 50, dtype=torch.int64, device=device),
    "wide logspace": lambda device: torch.logspace(-30, 30, 77, device=device).log10(),
    "thin triangle": lambda device: torch.tril_indices(2**40, 3, 2 - 2**40, device=device),
    "upper triangle": lambda device: torch.triu_indices(7, 4, -2, device=device),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_factory(name):
    assert_matches_cpu(lambda x: FACTORIES[name](x.device), torch.empty(0))


def test_linspace_has_exact_ends():
    assert torch.linspace(0.1, 0.7, 42, device="tpu")[[0, -1]].tolist() == torch.tensor([0.1, 0.7]).tolist()


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_new_start_compiles_nothing(dtype):
    torch.arange(0, 1, dtype=dtype, device="tpu").item()
    with counted() as counts:
        for position in (1, 2, 1000):
            assert torch.arange(position, position + 1, dtype=dtype, device="tpu").item() == position
    assert counts["programs"] == 0


def test_a_moving_slice_compiles_no_new_gradient():
    x = torch.zeros(16).to("tpu").requires_grad_()

    def gradient(start):
        return torch.autograd.grad(x[start : start + 3].sum() + x[start], x)[0].cpu()

    gradient(2)
    with counted() as counts:
        assert gradient(9).tolist() == [0] * 9 + [2, 1, 1] + [0] * 4
    assert counts["programs"] == 0


@pytest.mark.parametrize(("size", "step"), [(3, 1), (5, 2), (2, 7), (4, 4), (20, 1)])
def test_unfold_gradient(size, step):
    assert_matches_cpu(lambda x: x.unfold(1, size, step), torch.randn(2, 30, 3), grad=True)


def test_padding_and_cropping_at_once():
    assert_matches_cpu(lambda x: F.pad(x, (-3, 2, 1, -1), value=7), torch.randn(2, 3), grad=True)


@pytest.mark.parametrize("amounts", [(0, 0), (0, -1), (-1, 0, -2, 0)])
def test_a_pad_that_only_crops_ignores_its_value(amounts):
    assert_matches_cpu(lambda x: -F.pad(x, amounts, value=1e20), torch.randn(2, 3).half(), grad=True)


def test_triangle_drops_nans():
    assert_matches_cpu(lambda x: (x.tril(), x.triu(2**40), x.tril(2**40), x.trace()), 0 / torch.eye(3))


def test_fill_that_overflows_is_refused():
    with pytest.raises(RuntimeError, match="without overflow: 300"):
        F.pad(torch.zeros(2, dtype=torch.int8).to("tpu"), (1, 1), value=300)
