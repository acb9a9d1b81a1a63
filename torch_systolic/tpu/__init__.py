"""`torch.tpu`: the counterpart of `torch.cuda` for the device "tpu"."""

import importlib
from typing import Any

from torch_systolic import _C
from torch_systolic._runtime.explain.history import RecompilationWarning
from torch_systolic._runtime.explain.report import Compilation, Report, explain
from torch_systolic._runtime.modes import (
    EagerMode,
    Precision,
    eager_mode,
    get_eager_mode,
    get_precision,
    index_checks,
    precision,
    set_eager_mode,
    size_buckets,
)
from torch_systolic.tpu import compiler, profiler
from torch_systolic.tpu._devices import (
    Event,
    Stream,
    _exchange_device,
    _is_in_bad_fork,
    _lazy_init,
    _maybe_exchange_device,
    current_device,
    current_stream,
    default_stream,
    device,
    device_count,
    get_amp_supported_dtype,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    set_stream,
    stream,
    synchronize,
)
from torch_systolic.tpu._export import StableHloExport, export_stablehlo
from torch_systolic.tpu._memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
)
from torch_systolic.tpu._properties import DeviceProperties, get_device_name, get_device_properties
from torch_systolic.tpu._random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_systolic.tpu._stats import Stats, reset_stats, stats

__all__ = [
    "Compilation",
    "DeviceProperties",
    "EagerMode",
    "Event",
    "Precision",
    "RecompilationWarning",
    "Report",
    "StableHloExport",
    "Stats",
    "Stream",
    "compiler",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "eager_mode",
    "empty_cache",
    "explain",
    "export_stablehlo",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_eager_mode",
    "get_precision",
    "get_rng_state",
    "get_rng_state_all",
    "index_checks",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "precision",
    "profiler",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "size_buckets",
    "stats",
    "stream",
    "synchronize",
]


def __getattr__(name: str) -> Any:
    # Activation checkpointing saves the generator's state only if this is true.
    if name == "_initialized":
        return _C.is_started()
    if name == "distributed":
        return importlib.import_module("torch_systolic.tpu.distributed")
    raise AttributeError(f"module 'torch.tpu' has no attribute {name!r}")
