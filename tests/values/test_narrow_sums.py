"""Writes that add at repeated indices sum narrow floats in float32, and round once."""

import pytest
import torch

WRITES = {
    "index_add": lambda x, index, terms: x.index_add(0, index, terms),
    "index_put": lambda x, index, terms: x.index_put((index,), terms, accumulate=True),
    "put": lambda x, index, terms: x.put(index, terms, accumulate=True),
    "scatter_add": lambda x, index, terms: x.scatter_add(0, index, terms),
    "gradient of indexing": lambda x, index, terms: torch.autograd.grad(x.requires_grad_()[index], x, terms)[0],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", WRITES)
def test_a_count_does_not_stop_where_the_dtype_runs_out_of_digits(name, dtype):
    index = torch.arange(8192, device="tpu") % 2
    counts = WRITES[name](torch.zeros(3, dtype=dtype, device="tpu"), index, torch.ones_like(index, dtype=dtype))
    assert (counts.dtype, counts.tolist()) == (dtype, [4096, 4096, 0])
