"""A write gives the same result whatever else of its target went into the update."""

import functools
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


@pytest.mark.parametrize("turns", [1, 3])
def test_so_it_is_when_a_loop_has_its_target_under_another_name(turns):
    """XLA inlines a loop of one turn, and merges parts of a state that are alike."""

    def run(x):
        front = x[:-1]

        def body(turn, a, b, c):
            a, shifted, c = a.clone(), b.clone(), c.clone()
            a[1:], shifted[1:], c[1:] = b[:-1], b[:-1], front
            return turn + 1, a, shifted, c

        state = x.new_zeros((), dtype=torch.int32), x.clone(), x.clone(), x.clone()
        if x.is_cpu:
            return functools.reduce(lambda state, _: body(*state), range(turns), state)
        return while_loop(lambda turn, *_: turn < turns, body, state)

    def on_a_computed_target(x):
        return run(x.cumsum(0))

    x = torch.randint(9, (16, 4)).float()
    actual = torch.compile(on_a_computed_target, fullgraph=True)(x.to("tpu"))
    torch.testing.assert_close([one.cpu() for one in actual], list(on_a_computed_target(x)))


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_so_it_is_when_xla_moves_a_write_into_what_it_is_added_to(source):
    def run(table, rows):
        x, y = source(table * 2, rows), source(table * 3, rows).int()
        shifted = torch.zeros_like(x)
        shifted[1:] = x[:-1]
        return x + shifted, y + torch.zeros_like(y).index_add(0, rows[1:], y[:-1])

    assert_matches_cpu(run, torch.randint(9, (16, 4)).float(), torch.randperm(16))


def test_an_update_may_read_the_elements_that_it_replaces():
    def run(x, y):
        x[3:9] = x[3:9] * y + 1
        x[:, 1] += x[:, 1].exp2()
        x[2:6] = x[2:6].T.clone()
        x[5:11] -= x[5:11].amax(0)
        x[1:] = x[:-1] @ y[:4]
        return x

    assert_matches_cpu(run, torch.randint(3, (16, 4)).float(), torch.randint(3, (6, 4)).float())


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
