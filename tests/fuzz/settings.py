"""What the fuzzer changes in its process. The device's own settings stay the defaults."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def fuzzing():
    # Only the calling thread can be told to take subnormal numbers for zero. The count is not put back: once
    # set_num_threads has been given more than 1, MKL can hang in a batched LU.
    torch.set_num_threads(1)
    # Random programs earn many warnings, and they keep compiling.
    with warnings.catch_warnings(action="ignore"):
        yield
