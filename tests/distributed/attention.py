"""Cases for ranks.py: attention that is split between the ranks has the results and gradients of the whole."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard


def _whole():
    source = torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, heads, 32, 8, generator=source).requires_grad_() for heads in (4, 2, 2)]
    return [x.detach().to("tpu") for x in inputs], _attend(inputs)


def _attend(inputs):
    output = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    return [output.detach(), *torch.autograd.grad(output.square().sum(), inputs)]


def by_head_and_by_batch():
    mesh, (inputs, expected) = init_device_mesh("tpu", (dist.get_world_size(),)), _whole()
    for axis in (0, 1):
        results = _attend([distribute_tensor(x, mesh, [Shard(axis)]).requires_grad_() for x in inputs])
        assert all(x.placements == (Shard(axis),) for x in results)
        torch.testing.assert_close([x.full_tensor().cpu() for x in results], expected, atol=1e-4, rtol=1e-4)


def in_a_ring():
    mesh, (inputs, expected) = init_device_mesh("tpu", (dist.get_world_size(),)), _whole()
    with context_parallel(mesh, buffers=inputs, buffer_seq_dims=[2] * 3):
        assert inputs[0].size(2) == 32 // dist.get_world_size()
        results = _attend([x.detach().requires_grad_() for x in inputs])
    results = context_parallel_unshard(mesh, results, [2] * 4)
    torch.testing.assert_close([x.cpu() for x in results], expected, atol=1e-4, rtol=1e-4)
