"""The process group "tpu_dist". See docs/distributed.md; users reach it through `torch.distributed`."""

from torch_systolic._host.launch import set_tpu_launch_env
from torch_systolic.distributed._mesh import topology_aware_mesh
from torch_systolic.distributed._rehearsal import as_rank_zero
from torch_systolic.distributed._spmd import spmd_safe
from torch_systolic.distributed._traffic import Traffic, traffic_of

__all__ = ["Traffic", "as_rank_zero", "set_tpu_launch_env", "spmd_safe", "topology_aware_mesh", "traffic_of"]
