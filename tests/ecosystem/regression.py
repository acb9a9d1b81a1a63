"""A LightningModule that remembers what it predicted."""

import lightning
import torch

from tests.ecosystem.others import network


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.outputs = network(), []

    def training_step(self, batch):
        output = self.network(batch[0])
        self.outputs.append(output.detach())
        loss = torch.nn.functional.mse_loss(output, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)
