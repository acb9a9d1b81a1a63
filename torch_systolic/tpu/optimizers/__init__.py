"""Optimizers that keep their state in the open, under TorchTPU's names. `torch.optim` computes each update."""

from torch_systolic.tpu.optimizers._rules import AdamW, Muon, Optimizer, ParamGroup, Sgd
from torch_systolic.tpu.optimizers._trainer import SingleTraceTrainer

__all__ = ["AdamW", "Muon", "Optimizer", "ParamGroup", "Sgd", "SingleTraceTrainer"]
