"""Jobs of Lightning and torchao."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def regression_batches(size=4):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), size)


def auto_or_cpu(device):
    return {"accelerator": "cpu" if device == "cpu" else "auto", "devices": 1}


def lightning_trainer(device, folder):
    """`Trainer`, 8 steps, then 8 more from its checkpoint."""
    from lightning import Trainer

    from tests.ecosystem.regression import Regression

    options = auto_or_cpu(device) | {"precision": "bf16-mixed", "default_root_dir": folder, "logger": False}
    first, resumed = Trainer(max_epochs=1, **options), Trainer(max_epochs=2, **options)
    first.fit(Regression(), regression_batches())
    resumed.fit(model := Regression(), regression_batches(), ckpt_path=first.checkpoint_callback.best_model_path)
    assert {(output.device.type, output.dtype) for output in model.outputs} == {(device, torch.bfloat16)}
    # Trainer leaves a model on the CPU.
    return model.to(device), {"outputs": torch.cat(model.outputs), "weight": model.network[0].weight}


def fabric(device, folder):
    """`Fabric`, 8 steps, then saves and loads its state."""
    from lightning import Fabric

    helper, model = Fabric(**auto_or_cpu(device)), network()
    model, optimizer = helper.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    losses = []
    for x, y in helper.setup_dataloaders(regression_batches()):
        loss = nn.functional.mse_loss(model(x), y)
        helper.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    helper.save(f"{folder}/state.ckpt", {"model": model, "optimizer": optimizer})
    helper.load(f"{folder}/state.ckpt", {"model": (loaded := helper.setup(network()))})
    return loaded, {"losses": losses, "weight": loaded.module[0].weight}


def quantisation(device, folder):
    """Six linear layers with int8 weights and activations, twice."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))).to(device)
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    with torch.no_grad():
        return model, {"outputs": torch.stack([model(x.to(device)).cpu() for x in torch.randn(2, 32, 32)])}
