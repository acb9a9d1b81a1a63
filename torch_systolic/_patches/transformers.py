"""Adds the device's generator to the checkpoints of `Trainer`, which saves those of a closed list of devices.

A resumed run would otherwise draw the dropout masks and samples of its first steps again.
"""

import functools
import inspect
from pathlib import Path
from types import ModuleType
from typing import Any

import torch


def apply(trainer: ModuleType) -> None:
    save, load = trainer.Trainer._save_rng_state, trainer.Trainer._load_rng_state
    for method, folder in [(save, "output_dir"), (load, "checkpoint")]:
        if (parameters := list(inspect.signature(method).parameters)) != ["self", folder]:
            raise TypeError(f"{method.__name__} takes {', '.join(parameters)}")
    tpu = torch.get_device_module("tpu")

    @functools.wraps(save)
    def save_with_device(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == "tpu":
            torch.save(tpu.get_rng_state(), _file(self, output_dir))

    @functools.wraps(load)
    def load_with_device(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        # A checkpoint from another device has no such file.
        if self.args.device.type == "tpu" and checkpoint is not None and _file(self, checkpoint).exists():
            tpu.set_rng_state(torch.load(_file(self, checkpoint), weights_only=True))

    trainer.Trainer._save_rng_state = save_with_device
    trainer.Trainer._load_rng_state = load_with_device


def _file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"tpu_rng_state_{trainer.args.process_index}.pth")
