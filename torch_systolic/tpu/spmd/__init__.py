"""`torch.tpu.spmd`: one process drives many devices, and XLA partitions its programs."""

from torch_systolic.tpu.spmd._explain import Collective, Report, explain
from torch_systolic.tpu.spmd._global_mesh import get_global_mesh, set_global_mesh
from torch_systolic.tpu.spmd._marking import clear_sharding, mark_sharding, sharding_of
from torch_systolic.tpu.spmd._mesh import Mesh
from torch_systolic.tpu.spmd._modules import shard_module

__all__ = [
    "Collective",
    "Mesh",
    "Report",
    "clear_sharding",
    "explain",
    "get_global_mesh",
    "mark_sharding",
    "set_global_mesh",
    "shard_module",
    "sharding_of",
]
