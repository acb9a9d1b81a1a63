"""Padding stays on the device, and what crosses the host is counted."""

import torch

from tests.support import counted


def grow(cache, length):
    column = torch.ones(len(cache), 1).to("tpu")
    while cache.shape[1] < length:
        cache = torch.cat([cache, column], 1)
        assert cache.sum().item() == cache.numel()
    return cache


def test_a_cache_changes_bucket_on_the_device_and_is_cropped_on_the_host():
    cache = grow(torch.ones(256, 30).to("tpu"), 50)
    with torch.tpu.explain() as report, counted() as counts:
        cache = grow(cache, 140)
    assert (counts["bytes_to_host"], counts["bytes_to_device"]) == (90 * 4, 256 * 4)
    assert "repack" in {one.reason for one in report.compilations}
    with counted() as counts:
        assert cache.cpu().equal(torch.ones(256, 140))
    assert counts["bytes_to_device"] == counts["executions"] == 0


def test_a_ragged_batch_is_padded_before_it_is_sent():
    def run(lengths):
        batches = [torch.ones(length, 48).to("tpu") for length in lengths]
        assert [batch.exp().min().log().round().item() for batch in batches] == [1] * len(lengths)

    run(range(40, 45))
    with counted() as counts:
        run(range(45, 55))
    assert (counts["programs"], counts["executions"], counts["bytes_to_host"]) == (0, 10, 10 * 4)
    assert counts["bytes_to_device"] == 10 * 64 * 48 * 4


def test_an_upload_is_counted_once_and_owes_nothing_to_its_source():
    source = torch.ones(1000)
    with counted() as counts:
        x = source.to("tpu")
        source.zero_()
        assert x.sum().item() == x.neg().sum().abs().item() == 1000
    assert counts["bytes_to_device"] == 4000


def test_each_program_names_the_rule_that_ended_it():
    x = torch.ones(7, 3, 2).to("tpu")
    with torch.tpu.explain() as report:
        for _ in range(100):
            x.mul_(0.5).add_(1)
        x.exp().cpu()
        x.tanh().nonzero()
        x.cos_()
        torch.tpu.synchronize()
    assert list(dict.fromkeys(one.reason for one in report.compilations)) == [
        "loop: state",
        "read",
        "size from data",
        "synchronize",
    ]
