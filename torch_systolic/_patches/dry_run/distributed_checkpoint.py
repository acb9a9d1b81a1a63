"""In a dry run, sends a distributed checkpoint to a scratch folder if its own holds a real one."""

import os
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from torch_systolic._patches.dry_run import files

_PACKAGE = "torch.distributed.checkpoint"


def apply(checkpoint: ModuleType) -> None:
    saver, file_writer = checkpoint.state_dict_saver, checkpoint.FileSystemWriter
    choose_writer = saver._storage_setup
    on_a_file_system = sys.modules[f"{_PACKAGE}.filesystem"]._FileSystemWriter
    executors = saver._ThreadBasedAsyncCheckpointExecutor, saver._ProcessBasedAsyncCheckpointExecutor

    def safe_writer(writer: Any, checkpoint_id: Any, reader: bool = False) -> Any:
        guard, chosen = files.guard, choose_writer(writer, checkpoint_id, reader=reader)
        if guard is None or not isinstance(chosen, on_a_file_system) or not _holds_a_real_one(guard, chosen):
            return chosen
        files.warn_of_dropped_save(chosen.path)
        return file_writer(tempfile.mkdtemp(dir=guard.scratch), sync_files=False)

    def choose_now(execute: Callable[..., Any], _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """A save in the background may start after the dry run has ended, or in another process."""
        if files.guard is not None:
            writer = safe_writer(options.get("storage_writer"), options.get("checkpoint_id"))
            options |= {"storage_writer": writer, "checkpoint_id": None}
        return execute(*arguments, **options)

    for executor in executors:
        wrapt.wrap_function_wrapper(executor, "execute_save", choose_now)
    saver._storage_setup = safe_writer


def _holds_a_real_one(guard: files.Guard, writer: Any) -> bool:
    if "://" in str(writer.path):
        return bool(writer.fs.exists(writer.path))
    names = os.listdir(writer.path) if os.path.isdir(writer.path) else []
    return any(guard.is_real_checkpoint(os.path.realpath(os.path.join(writer.path, name))) for name in names)
