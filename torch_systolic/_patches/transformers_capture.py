"""Tells transformers when work is being captured. It then reads no mask on the host, as in a CUDA graph."""

import functools
from types import ModuleType

import torch

from torch_systolic import _C


def apply(import_utils: ModuleType) -> None:
    original = import_utils.is_cuda_stream_capturing

    @functools.wraps(original)
    def is_cuda_stream_capturing() -> bool:
        return bool(original() or (not torch.compiler.is_compiling() and _C.is_capturing()))

    vars(import_utils)["is_cuda_stream_capturing"] = is_cuda_stream_capturing
