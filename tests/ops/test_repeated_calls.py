"""ATen checks a structured op once for each signature. What only looks like an earlier call must not pass for it."""

import pytest
import torch


def layout_of(result):
    return [(x.dtype, x.shape, x.stride()) for x in (result if isinstance(result, tuple) else [result])]


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x + x,
        lambda x: x * 2,
        lambda x: x * 2.0,
        lambda x: x * torch.tensor(2.0, dtype=torch.float64),
        lambda x: x.sum(1),
        lambda x: x.sum(1, dtype=torch.float64),
        lambda x: x.cumsum(0),
        lambda x: tuple(x.max(0)),
        lambda x: torch.cat([x, x]),
        lambda x: x.div(3, rounding_mode="floor"),
        lambda x: x.clone().mul_(3),
        lambda x: x.clone().cumsum_(0),
        lambda x: x[:0].sum(0),
        lambda x: x[torch.tensor([2, 0])],
    ],
)
def test_a_repeated_call_gives_what_the_cpu_does(op):
    square = torch.arange(9).view(3, 3)
    for x in (square, square.T, square.float(), square.float().T, square.half()) * 2:
        expected, actual = op(x), op(x.to("tpu"))
        assert layout_of(actual) == layout_of(expected)
        torch.testing.assert_close(actual, expected, check_device=False)


def test_the_default_dtype_counts():
    x = torch.arange(3).to("tpu")
    assert [x.sin().dtype, x.sin().dtype] == [torch.float32] * 2
    torch.set_default_dtype(torch.float64)
    try:
        assert x.sin().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_numbers_count():
    x = torch.arange(3).to("tpu")
    assert (x**2).tolist() == (x**2).tolist() == [0, 1, 4]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="negative"):
            x**-2


def test_overlap_counts():
    x, y = (torch.arange(6.0).to("tpu") for _ in range(2))
    for _ in range(2):
        x[:4].add_(y[1:5])
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:4].add_(x[1:5])
    assert x.tolist() == [2, 5, 8, 11, 4, 5]
