"""What the fuzzer changes in its process. The device's own settings stay the defaults."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def fuzzing():
    threads = torch.get_num_threads()
    # Only the calling thread can be told to take subnormal numbers for zero.
    torch.set_num_threads(1)
    try:
        # Random programs earn many warnings, and they keep compiling.
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_num_threads(threads)
