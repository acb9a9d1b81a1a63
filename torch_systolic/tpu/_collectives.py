"""The collectives of `torch.tpu.ops`, over PyTorch's functional ones."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _name_and_size(group: Any) -> tuple[str, int]:
    found: Any = dist.group.WORLD if group is None else group
    found = torch._C._distributed_c10d._resolve_process_group(group) if isinstance(found, str) else found
    if found is None:
        raise RuntimeError("there is no process group; call torch.distributed.init_process_group first")
    return found.group_name, found.size()


def _awaited(tensor: Tensor) -> Tensor:
    result: Tensor = torch.ops._c10d_functional.wait_tensor(tensor)
    return result


def _registered() -> Any:
    # It defines the ops' gradients.
    import torch.distributed._functional_collectives

    return torch.ops._c10d_functional


def all_gather_dim(input: Tensor, dim: int, group: Any = None) -> Tensor:
    """Every rank's tensor, joined along `dim` in the order of the ranks."""
    name, size = _name_and_size(group)
    return _awaited(_registered().all_gather_into_tensor(input.movedim(dim, 0).contiguous(), size, name)).movedim(
        0, dim
    )


def reduce_scatter_dim(input: Tensor, dim: int, group: Any = None, reduce_op: str = "sum") -> Tensor:
    """This rank's equal part, along `dim`, of the reduction of every rank's tensor."""
    name, size = _name_and_size(group)
    if input.size(dim) % size:
        raise ValueError(f"dimension {dim} has size {input.size(dim)}; pad it to a multiple of the {size} ranks")
    rows = input.movedim(dim, 0).contiguous()
    return _awaited(_registered().reduce_scatter_tensor(rows, reduce_op, size, name)).movedim(0, dim)


def ragged_all_to_all(
    operand: Tensor,
    output: Tensor,
    input_offsets: Tensor,
    send_sizes: Tensor,
    output_offsets: Tensor,
    recv_sizes: Tensor,
    process_group_name: Any = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`output`, with the runs of rows that the ranks send written over it, as in XLA.

    Run i is `send_sizes[i]` rows of `operand` from `input_offsets[i]`. It goes to `output_offsets[i]` in its receiver's
    output. Each rank gets an equal number of consecutive runs, and `recv_sizes` are the sizes of those that arrive.
    """
    name, size = _name_and_size(process_group_name)
    vectors = input_offsets, send_sizes, output_offsets, recv_sizes
    if any(x.shape != (send_sizes.numel(),) for x in vectors) or len(send_sizes) % size or len(send_sizes) == 0:
        raise ValueError(
            f"the offsets and sizes have the sizes {[list(x.shape) for x in vectors]}; pass four vectors of one "
            f"length, a multiple of the {size} ranks"
        )
    if operand.shape[1:] != output.shape[1:] or operand.dtype != output.dtype:
        raise ValueError(
            f"the operand is {operand.dtype} {list(operand.shape)} but the output {output.dtype} {list(output.shape)}; "
            "they may differ only in their first size"
        )

    def exchange(x: Tensor) -> Tensor:
        return _awaited(
            _registered().all_to_all_single(x.contiguous(), [len(x) // size] * size, [len(x) // size] * size, name)
        )

    # Each row's place in its receiver's output, or -1. A peer gets the whole operand, and keeps its own rows.
    within = torch.arange(len(operand), device=operand.device) - input_offsets[:, None]
    is_sent = (within >= 0) & (within < send_sizes[:, None])
    places = exchange((within + output_offsets[:, None]).where(is_sent, -1).unflatten(0, (size, -1)).amax(1))
    holds = (is_sent.sum(1) == send_sizes).all() & (places < len(output)).all()
    holds &= ((places >= 0).sum(1) == recv_sizes.unflatten(0, (size, -1)).sum(1)).all()
    torch._assert_async(
        holds,
        "each run must lie inside the operand and the output, share no row with another for its peer, and have "
        "the size in its receiver's recv_sizes",
    )
    rows, places = all_gather_dim(operand, 0, name), places.flatten()
    spare = torch.cat([output, output.new_zeros(1, *output.shape[1:])])
    result = spare.index_copy(0, places.where(places >= 0, len(output)).clamp(max=len(output)), rows)[:-1]
    return result if out is None else out.copy_(result)
