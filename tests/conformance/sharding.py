"""Shards the inputs of samples at random."""

import math
from random import Random

import torch
from torch.utils._pytree import tree_leaves

from tests.conformance.results import MESH_SHAPES
from tests.fuzz.meshes import mesh_of, random_spec


def best_mesh(cases):
    """The one whose axes divide the most tensors. The cases share programs, and so a mesh."""
    leaves = tree_leaves([(case.args, case.kwargs) for case in cases])
    counts = [x.numel() for x in leaves if isinstance(x, torch.Tensor)]
    shape = max(MESH_SHAPES, key=lambda shape: sum(math.gcd(count, math.prod(shape)) > 1 for count in counts))
    return mesh_of((tuple(range(math.prod(shape))), shape))


class Sharder:
    """Marks each tensor that it is given. One seed gives the same specs."""

    def __init__(self, mesh, seed):
        self._mesh = mesh
        self._random = Random(seed)
        self.has_split = False

    def __call__(self, x):
        sizes = self._mesh.mesh_shape
        spec = random_spec(self._random, sizes, x.shape, unused_share=0.1, uneven_share=0.1)
        self.has_split |= any(
            axes and size and size % sizes[axes[0]] == 0 for size, axes in zip(x.shape, spec, strict=True)
        )
        return torch.tpu.spmd.mark_sharding(x, self._mesh, spec)
