"""Prints a tensor from a copy on the host.

Formatting reads a tensor up to thousands of times, and PyTorch's list of devices that it copies from first is closed.
"""

import inspect
from typing import Any

import torch

# Fetching this many is quicker than compiling a program that picks out the ones that are shown.
_MOST_ELEMENTS_FETCHED = 1 << 20


def apply(printing: Any) -> None:
    format_values, options, printoptions = printing._tensor_str, printing.PRINT_OPTS, printing.printoptions
    if len(parameters := inspect.signature(format_values).parameters) != 2:
        raise TypeError(f"_tensor_str takes {', '.join(parameters)}")

    def format_from_host(tensor: torch.Tensor, indent: int) -> str:
        if tensor.device.type != "tpu":
            return str(format_values(tensor, indent))
        if tensor.numel() <= max(options.threshold, _MOST_ELEMENTS_FETCHED):
            return str(format_values(tensor.cpu(), indent))
        with printoptions(threshold=0):
            return str(format_values(_edges(tensor, options.edgeitems).cpu(), indent))

    printing._tensor_str = format_from_host


def _edges(tensor: torch.Tensor, shown: int) -> torch.Tensor:
    """What a summary shows, and between the ends of each dimension one element for its "..." to stand for."""
    for dim, size in enumerate(tensor.shape):
        if size > 2 * shown + 1:
            tensor = torch.cat([tensor.narrow(dim, 0, shown + 1), tensor.narrow(dim, size - shown, shown)], dim)
    return tensor
