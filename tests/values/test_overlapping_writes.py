"""A write gives the same result whatever else of its target went into the update."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import while_loop

from tests.support import assert_matches_cpu, counted

SOURCES = {
    "an input": lambda table, rows: table,
    "an index": lambda table, rows: table[rows],
    "an embedding": lambda table, rows: F.embedding(rows, table),
    "a sort": lambda table, rows: table.sort(0).values,
    "a running sum": lambda table, rows: table.cumsum(0),
    "a product": lambda table, rows: table @ table[:4],
}


def shift_down(x, rows):
    x[1:] = x[:-1].clone()


def shift_right(x, rows):
    x[:, 1:] = x[:, :-1].clone()


def smooth(x, rows):
    x[1:-1] = (x[:-2] + x[2:]) / 2


def mirror(x, rows):
    x[2:] = x.flip(0)[2:]


def shift_through_a_flat_view(x, rows):
    x.view(-1)[3:] = x.view(-1)[:-3].clone()


def scatter_neighbours(x, rows):
    x[rows[1:]] = x[:-1] * 2


def add_neighbours(x, rows):
    x.index_add_(0, rows, x.roll(1, 0))


WRITES = [shift_down, shift_right, smooth, mirror, shift_through_a_flat_view, scatter_neighbours, add_neighbours]


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_an_update_is_made_from_the_old_elements(source):
    def run(table, rows):
        targets = [source(table.clone() * (i + 1), rows) for i in range(len(WRITES))]
        for write, x in zip(WRITES, targets, strict=True):
            write(x, rows)
        return targets

    assert_matches_cpu(run, torch.randint(9, (16, 4)).float(), torch.randperm(16))


@pytest.mark.parametrize("write", WRITES)
def test_so_it_is_when_the_target_is_donated_or_padded(write):
    for length in (9, 10, 11, 12):
        expected, rows = torch.randn(length, 4), torch.randperm(length)
        x = expected.to("tpu")
        for _ in range(2):
            write(expected, rows)
            write(x, rows.to("tpu"))
            torch.testing.assert_close(x.cpu(), expected)


def test_so_it_is_in_a_loop_on_the_device():
    def body(turn, x, rows):
        x = x[rows]
        x[1:] = x[:-1].clone()
        return turn + 1, x, rows.clone()

    def run(*state):
        return while_loop(lambda turn, x, rows: turn < 3, body, state)[1]

    state = torch.tensor(0), torch.arange(16.0), torch.arange(16)
    actual = torch.compile(run, fullgraph=True)(*(one.to("tpu") for one in state))
    assert actual.tolist() == body(*body(*body(*state)))[1].tolist()


def test_the_usual_top_p_filter():
    def keep_top_p(logits):
        ordered, order = logits.sort(descending=True)
        is_dropped = ordered.softmax(-1).cumsum(-1) > 0.7
        is_dropped[..., 1:] = is_dropped[..., :-1].clone()
        is_dropped[..., 0] = False
        return logits.masked_fill(is_dropped.scatter(1, order, is_dropped), -torch.inf)

    assert_matches_cpu(keep_top_p, torch.randn(1, 50))
    assert_matches_cpu(keep_top_p, torch.randn(3, 50))


@pytest.mark.parametrize("by_index", [False, True])
def test_a_cache_is_still_written_in_place(by_index):
    cache = torch.zeros(2, 4096, 64, device="tpu")
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.max_memory_allocated()
    with counted():
        for position in range(3):
            cache[:, torch.tensor([position]).to("tpu") if by_index else position] = torch.ones(64).to("tpu").exp()
            torch.tpu.synchronize()
    assert torch.tpu.max_memory_allocated() - before < cache.nbytes // 2
    assert cache.count_nonzero().item() == 2 * 3 * 64


@pytest.mark.parametrize(
    ("make", "arguments"), [(torch.arange, (1, 5)), (torch.linspace, (1, 4, 4)), (torch.logspace, (0, 3, 4, 2))]
)
def test_a_range_stays_inside_an_output_of_another_shape(make, arguments):
    assert_matches_cpu(lambda base: make(*arguments, out=base[:, 1:]), torch.zeros(2, 3))


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, column: x.masked_fill_(torch.arange(3, device=x.device) == column, 1),
        lambda x, column: x.index_fill_(1, column, 2),
        lambda x, column: x.index_put_((column - 1, column), x.new_full((), 3)),
        lambda x, column: x.index_put_((column.repeat(2), column), x.new_ones(2), accumulate=True),
    ],
)
def test_a_fill_of_an_expanded_tensor_reaches_its_base(fill):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_matches_cpu(lambda base, column: fill(base.expand(2, 3), column), torch.randn(1, 3), torch.tensor([1]))


@pytest.mark.parametrize("width", [4, 8, 16])
def test_a_last_row_that_differs_from_the_vectorised_ones_is_written(width):
    def add_to_corner(corner, rest):
        rows = torch.ops.aten.select_backward(corner, (17, width // 2), 0, 16)
        return torch.ops.aten.slice_backward(rows, (17, width), 1, width // 2, width, 1) + rest.view(17, width)

    assert_matches_cpu(add_to_corner, torch.randn(width // 2), torch.randn(17 * width // 2, 2))
