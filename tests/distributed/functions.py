"""Cases for ranks.py: the collectives of torch.tpu.ops."""

import torch
import torch.distributed as dist

ops = torch.tpu.ops


def _of_rank(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def along_a_dimension():
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = [_of_rank(one, 3, size) for one in range(size)]
    x = parts[rank].to("tpu").requires_grad_()
    whole = ops.all_gather_dim(x, 1)
    whole.square().sum().backward()
    torch.testing.assert_close([whole.cpu(), x.grad.cpu()], [torch.cat(parts, 1), 2 * size * parts[rank]])
    torch.testing.assert_close(ops.reduce_scatter_dim(x, -1).cpu(), sum(parts)[:, rank, None])


def expert_parallel():
    """Each rank has one expert. Tokens go to theirs and come back, and no routing compiles anything."""
    rank, size, tokens = dist.get_rank(), dist.get_world_size(), 6
    experts = _of_rank(99, size, 4, 4)
    for step in range(3):
        x = _of_rank(rank + 10 * step, tokens, 4)
        chosen = x[:, :size].argmax(1)
        expected = torch.einsum("ti,tio->to", x, experts[chosen])

        x, chosen = x.to("tpu").requires_grad_(), chosen.to("tpu")
        order = chosen.argsort(stable=True)
        sent = (chosen[:, None] == torch.arange(size, device="tpu")).sum(0)
        # [sender, receiver]
        counts = ops.all_gather_dim(sent[None], 0)
        in_sender, in_receiver = counts.cumsum(1) - counts, counts.cumsum(0) - counts
        there = in_sender[rank], sent, in_receiver[rank], counts[:, rank]
        arrived = ops.ragged_all_to_all(x[order], x.new_zeros(size * tokens, 4), *there, dist.group.WORLD.group_name)
        back = in_receiver[:, rank], counts[:, rank], in_sender[:, rank], sent
        y = ops.ragged_all_to_all(arrived @ experts[rank].to("tpu"), torch.zeros_like(x), *back)[order.argsort()]
        y.sum().backward()
        torch.testing.assert_close([y.cpu(), x.grad.cpu()], [expected, experts[chosen.cpu()].sum(2)])
