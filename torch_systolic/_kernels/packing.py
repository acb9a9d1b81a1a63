"""Packs and unpacks sequences with one gather, where PyTorch copies each run of time steps by itself.

The lengths live on the host. PyTorch's op runs there on the rows' numbers, which also checks the arguments.
"""

import torch
from torch import Tensor


def pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    numbers = torch.arange(padded.size(0) * padded.size(1), device="cpu").view(padded.shape[:2])
    rows, batch_sizes = torch._pack_padded_sequence(numbers, lengths, batch_first)
    return padded.flatten(0, 1).index_select(0, rows.to(padded.device)), batch_sizes


def unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total_length: int
) -> tuple[Tensor, Tensor]:
    numbers = torch.arange(data.size(0), device="cpu")
    rows, lengths = torch._VF._pad_packed_sequence(numbers, batch_sizes, False, -1, total_length)
    taken = data.index_select(0, rows.clamp(min=0).flatten().to(data.device)).unflatten(0, rows.shape)
    is_padding = (rows < 0).view(*rows.shape, *[1] * (data.dim() - 1))
    padded = taken.masked_fill(is_padding.to(data.device), fill)
    return padded.transpose(0, 1) if batch_first else padded, lengths
