"""The mesh that a process uses when it names no other."""

from torch_systolic.tpu.spmd._mesh import Mesh

_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh | None) -> None:
    """Sets the process's mesh, which `shard_module` uses when it is given none. It shards nothing by itself."""
    global _global_mesh
    _global_mesh = None if mesh is None else checked(mesh)


def get_global_mesh() -> Mesh | None:
    """The mesh that `set_global_mesh` was last given, or None."""
    return _global_mesh


def checked(mesh: object) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"the mesh is a {type(mesh).__name__}; pass a torch.tpu.spmd.Mesh")
    return mesh
