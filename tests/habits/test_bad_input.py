"""Bad indices, sizes that cannot fit, and kinds of tensor that the device does not hold."""

import pytest
import torch
import torch.nn.functional as F

from tests.habits.scenario import ramp

LOOKUPS = {
    "embedding": lambda table, index: F.embedding(index, table),
    "index": lambda table, index: table[index],
    "index_select": lambda table, index: table.index_select(0, index),
    "gather": lambda table, index: table.gather(0, index[:, None]),
    "scatter": lambda table, index: table.scatter(0, index[:, None], 0.0),
    "index_put": lambda table, index: table.index_put((index,), table[0]),
    "nll_loss": lambda table, index: F.nll_loss(table[:2], index),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_index_costs_only_its_own_op(name):
    table, good = ramp("tpu", 3, 3), torch.tensor([2, 0])
    with pytest.raises(IndexError, match=f"{name}.* 4294967297 is out of bounds"):
        LOOKUPS[name](table, torch.tensor([0, 2**32 + 1]).to("tpu"))
    torch.testing.assert_close(LOOKUPS[name](table, good.to("tpu")).cpu(), LOOKUPS[name](table.cpu(), good))


@pytest.mark.parametrize("read", [torch.Tensor.tolist, repr, torch.nonzero, lambda _: torch.tpu.synchronize()])
def test_a_bad_index_raises_even_if_its_result_is_dropped(read):
    table = ramp("tpu", 3)
    table[torch.tensor([3.0]).to("tpu").long()]
    with pytest.raises(IndexError, match="index 3"):
        read(table)
    assert table.tolist() == [1, 2, 3]


def test_the_index_check_can_be_turned_off():
    with torch.tpu.index_checks(False):
        assert ramp("tpu", 3)[torch.tensor([7]).to("tpu")].tolist() == [3]


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**45, device="tpu"),
        lambda: torch.zeros(2**20, 2**20, device="tpu"),
        lambda: torch.randn(2**45, device="tpu"),
        lambda: torch.ones(2**20, 1, device="tpu") + torch.ones(2**20, device="tpu"),
        lambda: ramp("tpu", 1).expand(2**45).contiguous(),
        lambda: ramp("tpu", 1).resize_(2**45),
        lambda: torch.UntypedStorage(2**62, device="tpu"),
    ],
)
def test_a_tensor_that_cannot_fit_raises_at_once(allocate):
    with pytest.raises(torch.OutOfMemoryError, match="GiB"):
        allocate()
    assert (ramp("tpu", 2) + 1).tolist() == [2, 3]


def test_tensors_that_cannot_fit_together_raise_when_they_are_computed():
    weight = ramp("tpu", 2).add_(1)
    size = torch.tpu.mem_get_info()[1] // 4 * 2 // 3
    halves = [torch.full((size,), float(value), device="tpu") for value in range(2)]
    with pytest.raises(torch.OutOfMemoryError):
        torch.tpu.synchronize()
    del halves
    assert weight.tolist() == [2, 3]


def test_a_failed_resize_leaves_the_tensor_as_it_was():
    tensor = ramp("tpu", 2)
    with pytest.raises(torch.OutOfMemoryError):
        tensor.resize_(2**45)
    assert tensor.tolist() == [1, 2]


def jagged(device):
    return torch.nested.nested_tensor([ramp(device, 2, 8), ramp(device, 3, 8)], layout=torch.jagged)


def jagged_attention():
    F.scaled_dot_product_attention(*[jagged("tpu").unflatten(-1, (2, 4)).transpose(1, 2)] * 3)


def test_jagged_tensors_are_dense_underneath_and_give_the_cpus_values():
    actual, expected = (F.linear(jagged(device), ramp(device, 3, 8)).relu().unbind() for device in ("tpu", "cpu"))
    torch.testing.assert_close(actual, expected, check_device=False)


UNSUPPORTED = {
    "move_csr": lambda: torch.eye(2).to_sparse_csr().to("tpu"),
    "make_csr": lambda: torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 1), device="tpu"),
    "to_coo": lambda: ramp("tpu", 2, 2).to_sparse(),
    "to_csr": lambda: ramp("tpu", 2, 2).to_sparse_csr(),
    "sparse_operand": lambda: torch.eye(2).to_sparse() @ ramp("tpu", 2, 2),
    "move_quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8).to("tpu"),
    "quantize": lambda: torch.quantize_per_tensor(ramp("tpu", 2), 0.1, 0, torch.qint8),
    "empty_quantized": lambda: torch.empty(2, dtype=torch.qint8, device="tpu"),
    "move_nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]).to("tpu"),
    "make_nested": lambda: torch.nested.nested_tensor([ramp("tpu", 1), ramp("tpu", 2)]),
    "jagged_attention": jagged_attention,
    "as_nested": lambda: torch.nested.as_nested_tensor(ramp("tpu", 2, 2)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", UNSUPPORTED)
def test_sparse_quantized_and_nested_tensors_are_refused(name):
    with pytest.raises(NotImplementedError, match="holds only dense tensors"):
        UNSUPPORTED[name]()


def test_a_dtype_that_xla_lacks_is_named():
    with pytest.raises(NotImplementedError, match="no dtype Float8_e4m3fnuz"):
        torch.zeros(2, dtype=torch.float8_e4m3fnuz).to("tpu")
