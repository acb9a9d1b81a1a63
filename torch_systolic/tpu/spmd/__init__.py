"""`torch.tpu.spmd`: one process drives many devices, and XLA partitions its programs."""

from torch_systolic.tpu.spmd._explain import Collective, Report, explain
from torch_systolic.tpu.spmd._marking import mark_sharding, sharding_of
from torch_systolic.tpu.spmd._mesh import Mesh
from torch_systolic.tpu.spmd._modules import shard_module

__all__ = ["Collective", "Mesh", "Report", "explain", "mark_sharding", "shard_module", "sharding_of"]
