"""Integers that follow from what the host sent are read without a launch."""

import pytest
import torch

from tests.support import counted

QUESTIONS = [
    lambda x: x.sum(),
    lambda x: (x != 3).all(),
    lambda x: (x[:, 1:] > 100).any(),
    lambda x: x.T.sum(1)[2] * 2 - 1,
    lambda x: x.amin(0).amax(),
    lambda x: x.prod(1, dtype=torch.int8)[1],
    lambda x: x.bool().sum() == x.numel(),
]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8])
@pytest.mark.parametrize("question", QUESTIONS)
def test_the_answer_is_the_cpus_and_the_devices(question, dtype):
    x = torch.randint(-128, 128, (3, 5)).to(dtype)
    with counted() as counts:
        result = question(x.to("tpu"))
        answer = result.item()
    assert (counts["host_answers"], counts["executions"]) == (1, 0)
    assert repr(answer) == repr(question(x).item()) == repr(result.cpu().item())


def test_floats_large_arrays_and_what_the_device_made_are_read_from_it():
    with counted() as counts:
        for x in (
            torch.ones(4).to("tpu"),
            torch.ones(2**19, dtype=torch.int32).to("tpu"),
            torch.arange(4, device="tpu"),
        ):
            assert x.sum().item() > 0
    assert (counts["host_answers"], counts["executions"]) == (0, 3)
