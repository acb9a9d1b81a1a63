"""Laying a mesh of ranks over the chips of a slice."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_systolic.distributed._group import groups


def topology_aware_mesh(mesh_shape: Sequence[int]) -> torch.Tensor:
    """The world's ranks in `mesh_shape`, for `DeviceMesh("tpu", ...)`. Name the busiest dimension last.

    Each group along the last dimension is a block of neighbouring chips, each along the one before a block of such
    blocks, and so on. Where the devices have no coordinates, the ranks are in order.
    """
    world = dist.group.WORLD
    if world is None or world not in groups:
        raise RuntimeError('topology_aware_mesh needs the ranks\' devices; call init_process_group("tpu_dist") first')
    return arrange(groups[world].positions, tuple(mesh_shape))


def position_of(attributes: Mapping[str, Any]) -> list[int]:
    """A device's chip coordinates and then its core, from the plugin's attributes. Empty if it gives none."""
    return [*attributes["coords"], attributes.get("core_on_chip", 0)] if "coords" in attributes else []


def arrange(positions: Sequence[Sequence[int]], shape: tuple[int, ...]) -> torch.Tensor:
    """`positions` hold each rank's chip coordinates and then its core."""
    count = len(positions)
    if math.prod(shape) != count or any(size < 1 for size in shape):
        raise ValueError(f"a mesh of {list(shape)} does not hold the {count} ranks; its sizes must multiply to {count}")
    axes = [sorted(set(axis)) for axis in zip(*positions, strict=True)]
    grid = [len(axis) for axis in axes]
    if not grid or math.prod(grid) != count:
        return torch.arange(count, device="cpu").view(shape)

    places = [[axis.index(value) for axis, value in zip(axes, position, strict=True)] for position in positions]
    indices: list[list[int]] = [[] for _ in positions]
    for size in reversed(shape):
        block = _best_block(grid, size)
        for place, index in zip(places, indices, strict=True):
            index.insert(0, _step_along_snake(block, [at % side for at, side in zip(place, block, strict=True)]))
            place[:] = [at // side for at, side in zip(place, block, strict=True)]
        grid = [extent // side for extent, side in zip(grid, block, strict=True)]
    return torch.tensor(sorted(range(count), key=indices.__getitem__), device="cpu").view(shape)


def _best_block(grid: list[int], size: int) -> tuple[int, ...]:
    """A chip's cores come first, then whole axes, which may wrap round into rings, then compactness."""

    def cost(block: tuple[int, ...]) -> tuple[int, int, int]:
        return -block[-1], sum(1 < side < extent for side, extent in zip(block, grid, strict=True)), sum(block)

    sides = ([side for side in range(1, extent + 1) if extent % side == 0] for extent in grid)
    return min((block for block in itertools.product(*sides) if math.prod(block) == size), key=cost)


def _step_along_snake(block: tuple[int, ...], place: list[int]) -> int:
    """Successive steps are neighbours. With the shortest side outermost, a block two wide closes into a ring."""
    step = 0
    for side, at in sorted(zip(block, place, strict=True), key=lambda pair: pair[0]):
        step = step * side + (side - 1 - at if step % 2 else at)
    return step
