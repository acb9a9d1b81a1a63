"""Mode blocks end, in whatever order threads leave them."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_systolic import _C
from torch_systolic._runtime.setting import Setting

tpu = torch.tpu
FUSED, NEVER, BLOCKING = tpu.EagerMode


@pytest.fixture
def elsewhere():
    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *arguments: thread.submit(function, *arguments).result()


@pytest.mark.parametrize(
    ("block", "read", "ours", "theirs"),
    [
        (tpu.index_checks, _C.checks_indices, False, False),
        (tpu.size_buckets, _C.uses_size_buckets, False, False),
        (tpu.precision, tpu.get_precision, tpu.Precision.DEFAULT, tpu.Precision.HIGH),
        (tpu.eager_mode, tpu.get_eager_mode, NEVER, BLOCKING),
        (tpu.set_eager_mode, tpu.get_eager_mode, NEVER, BLOCKING),
    ],
)
def test_overlapping_blocks_of_two_threads_both_end(elsewhere, block, read, ours, theirs):
    usual = read()
    with contextlib.ExitStack() as other:
        with block(ours):
            elsewhere(lambda: other.enter_context(block(theirs)))
        assert read() == theirs
        elsewhere(other.close)
    assert read() == usual


def test_compiler_options_of_two_threads_add_up_and_end(elsewhere, monkeypatch):
    given = []
    monkeypatch.setattr(_C, "set_compiler_options", given.append)
    with contextlib.ExitStack() as other:
        with tpu.compiler.custom_compiler_options({"a": 1, "b": 1}):
            elsewhere(other.enter_context, tpu.compiler.custom_compiler_options({"b": 2}))
        elsewhere(other.close)
    assert given == [{"a": 1, "b": 1}, {"a": 1, "b": 2}, {"b": 2}, {}]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_latest_block_that_is_open_holds(order):
    applied = []
    setting = Setting("default", applied.append)
    blocks = {value: setting.block(value) for value in range(3)}
    for block in blocks.values():
        block.__enter__()
    for value in order:
        blocks.pop(value).__exit__(None, None, None)
        assert applied[-1] == ["default", *blocks]


def test_a_plain_call_ends_with_its_own_threads_block_and_outlives_anothers(elsewhere):
    with tpu.eager_mode(NEVER):
        tpu.set_eager_mode(BLOCKING)
        assert tpu.get_eager_mode() == BLOCKING
    assert tpu.get_eager_mode() == FUSED
    try:
        with tpu.eager_mode(NEVER):
            elsewhere(tpu.set_eager_mode, BLOCKING)
            assert tpu.get_eager_mode() == BLOCKING
        assert tpu.get_eager_mode() == BLOCKING
    finally:
        tpu.set_eager_mode(FUSED)


def test_a_block_that_cannot_begin_leaves_nothing():
    with pytest.raises(TypeError), tpu.index_checks("no"):
        pass
    with tpu.index_checks(False):
        pass
    assert _C.checks_indices()
