"""torch.cond and while_loop stay on the device, and checkpointing recomputes."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import counted


def results_on_tpu(function, *inputs):
    """Also asserts that the only read is that of the result."""
    with counted() as counts:
        result = function(*(x.to("tpu") for x in inputs)).cpu()
    assert counts["host_reads"] == 1
    return result


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign):
    def with_gradient(x, function):
        y = function(x.requires_grad_())
        return torch.stack([y, *torch.autograd.grad(y.sum(), x)])

    def reference(x):
        return (x + 1).sin() * x if sign > 0 else (x + 1).exp()

    function = torch.compile(lambda x: torch.cond(x.sum() > 0, lambda y: y.sin() * x, torch.exp, (x + 1,)))
    x = sign * torch.rand(3, 3)
    torch.testing.assert_close(results_on_tpu(lambda x: with_gradient(x, function), x), with_gradient(x, reference))


def test_only_the_chosen_branch_is_checked():
    @torch.compile(backend="tpu", fullgraph=True)
    def function(x, i):
        return torch.cond(i.sum() < 5, lambda: x[i], lambda: x[:1] * 0)

    x = torch.arange(3.0)
    assert results_on_tpu(function, x, torch.tensor([2])) == 2
    assert results_on_tpu(function, x, torch.tensor([9])) == 0
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        results_on_tpu(function, x, torch.tensor([4]))


def test_while_loop():
    @torch.compile(backend="tpu", fullgraph=True)
    def sum_up_to(x, n):
        state = n.new_zeros(1), x.new_zeros(1)
        return torch.while_loop(lambda i, _: i.sum() < n, lambda i, total: (i + 1, total + x[i]), state)[1]

    x = torch.tensor([1.0, 2, 4])
    assert [results_on_tpu(sum_up_to, x, torch.tensor(n)).item() for n in range(4)] == [0, 1, 3, 7]
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        results_on_tpu(sum_up_to, x, torch.tensor(4))


def test_each_turn_of_a_loop_draws_afresh():
    @torch.compile(backend="tpu", fullgraph=True)
    def last_two_draws(i, x):
        return torch.while_loop(lambda i, *_: i < 2, lambda i, a, b: (i + 1, b * 1, torch.rand_like(b)), (i, x, x * 1))

    _, a, b = last_two_draws(torch.tensor(0).to("tpu"), torch.zeros(8, device="tpu"))
    assert a.all() and not a.equal(b)


def block(x, w):
    hidden = F.dropout(x @ w, 0.3).tanh()[None]
    return F.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.2)[0]


def test_checkpointing_repeats_the_draws_behind_barriers(tmp_path):
    def gradients(function):
        torch.manual_seed(1)
        return [gradient.cpu() for gradient in torch.autograd.grad(function(x, w).sum(), (x, w))]

    @torch.compile(backend="tpu", fullgraph=True)
    def checkpointed(x, w):
        return checkpoint(block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False)

    x, w = (torch.randn(4, 4).to("tpu").requires_grad_() for _ in range(2))
    expected = gradients(lambda x, w: block(block(x, w), w))
    torch.tpu._C.set_dump_directory(bytes(tmp_path))
    try:
        torch.testing.assert_close(gradients(checkpointed), expected)
    finally:
        torch.tpu._C.set_dump_directory(b"")
    (program,) = tmp_path.iterdir()
    # Barriers of one operand have other jobs.
    assert len(re.findall(r'optimization_barrier"\(%\d+, ', program.read_text())) == 2
