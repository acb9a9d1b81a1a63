"""What a program on a mesh has besides: its mesh, random specs, and the helpers that its text calls."""

import functools
import math

import torch

DEVICES = 8
# Each is the devices' order and the shape. An axis of 4 has two prime factors, and a size may divide by just one.
MESHES = [
    ((0, 1, 2, 3), (2, 2)),
    ((0, 1, 2, 3), (2, 2)),
    ((0, 1, 2, 3), (4,)),
    ((2, 0, 1), (3,)),
    ((5, 4, 3, 2, 1, 0), (2, 3)),
    ((0, 1, 2, 3, 4, 5, 6, 7), (4, 2)),
]


def random_spec(random, mesh_shape, sizes, unused_share=0.2, uneven_share=0.2):
    """Most axes go to a dimension that they divide, since the others split less or not at all."""
    entries, left = [[] for _ in sizes], list(sizes)
    for axis in random.sample(range(len(mesh_shape)), len(mesh_shape)):
        if not sizes or random.random() < unused_share:
            continue
        even = [i for i, size in enumerate(left) if math.gcd(size, mesh_shape[axis]) > 1]
        dimension = random.choice(even if even and random.random() >= uneven_share else range(len(sizes)))
        entries[dimension].append(axis)
        left[dimension] //= math.gcd(left[dimension], mesh_shape[axis])
    return tuple(tuple(axes) or None for axes in entries)


# Not functools.cache, which torch.compile would look through.
_made = {}


def mesh_of(mesh):
    if mesh not in _made:
        _made[mesh] = torch.tpu.spmd.Mesh(*mesh)
    return _made[mesh]


def shard(x, mesh, spec):
    """It does nothing on the CPU, or without a mesh."""
    if x.is_cpu or mesh is None:
        return x
    return torch.tpu.spmd.mark_sharding(x, mesh_of(mesh), spec)


def tame(x):
    """Finite and small. Where a convolution or a factorisation spreads a NaN is its algorithm's own affair."""
    return x.nan_to_num(0.5).clamp(-4, 4).float()


def definite(x):
    """A well-conditioned matrix for each matrix of `x`."""
    x = tame(x)
    return x @ x.mT / (16 * x.shape[-1]) + torch.eye(x.shape[-2], device=x.device)


_DRAWS = {
    "rand": lambda shape, **where: torch.rand(shape, **where),
    "randint": lambda shape, **where: torch.randint(100, shape, **where),
    "bernoulli": lambda shape, generator, device: torch.empty(shape, device=device).bernoulli_(
        0.3, generator=generator
    ),
    "randperm": lambda shape, **where: torch.randperm(shape[-1], **where),
}


def _draw_on_device(kind, shape, seed):
    return _DRAWS[kind](shape, generator=torch.Generator("tpu").manual_seed(seed), device="tpu")


@functools.lru_cache(1024)
def _drawn_alone(kind, shape, seed):
    with torch.utils._python_dispatch._disable_current_modes():
        return _draw_on_device(kind, shape, seed).cpu()


@torch.compiler.disable
def draw(kind, like, seed):
    """Random numbers. The CPU's generator is another, so the CPU is given what the device draws without a mesh."""
    return _drawn_alone(kind, like.shape, seed).clone() if like.is_cpu else _draw_on_device(kind, like.shape, seed)
