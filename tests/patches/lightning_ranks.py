"""Trains with Trainer or Fabric and saves a checkpoint. As a script, on two ranks of the device."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader

from tests.ecosystem.others import regression_batches
from tests.ecosystem.regression import Regression


def model_and_batches(ranks):
    """Each step has all samples, so that their order and their split between ranks do not matter."""
    torch.manual_seed(0)
    samples = regression_batches().dataset
    return Regression(), DataLoader(samples, len(samples) // ranks)


def with_trainer(path, **options):
    trainer = lightning.Trainer(max_epochs=4, logger=False, enable_checkpointing=False, **options)
    model, batches = model_and_batches(trainer.world_size)
    trainer.fit(model, batches)
    assert {output.device.type for output in model.outputs} == {options.get("accelerator", "tpu")}
    trainer.save_checkpoint(path)


def fabric_rank(fabric, path, device):
    module, batches = model_and_batches(fabric.world_size)
    model, optimizer = fabric.setup(module.network, module.configure_optimizers())
    for x, y in list(fabric.setup_dataloaders(batches)) * 4:
        assert x.device.type == device
        fabric.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    fabric.save(path, {"state_dict": model})


def with_fabric(path, **options):
    lightning.Fabric(**options).launch(fabric_rank, path, options.get("accelerator", "tpu"))


WAYS = {"trainer": with_trainer, "fabric": with_fabric}

if __name__ == "__main__":
    kind, strategy, path = sys.argv[1:]
    WAYS[kind](path, strategy=strategy, devices=2)
