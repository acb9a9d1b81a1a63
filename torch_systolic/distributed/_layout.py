"""The replica groups of a collective.

A program names every device of the slice: given just a subgroup's, libtpu takes them for a smaller slice, and fails or
crashes. Its groups must be of one size and cover all those devices.
"""

import functools
from typing import NamedTuple

# PJRT's ids.
Devices = tuple[int, ...]


class Layout(NamedTuple):
    devices: list[int]
    # Positions in `devices`, group after group.
    groups: list[int]
    group_size: int


def completed(devices: Devices, groups: tuple[Devices, ...]) -> list[Devices]:
    """`groups`, and more of their size for the other devices.

    Those are shifted copies where that works out, as along an axis of a mesh, whose groups then share one program.
    """
    ordered = sorted(devices)
    position = {device: index for index, device in enumerate(ordered)}
    known = [[position[device] for device in group] for group in groups]
    members = {index for group in known for index in group}
    copies: list[list[int]] = []
    left = set(range(len(ordered)))
    while left:
        shift = min(left) - min(members)
        if not (shifted := {index + shift for index in members}) <= left:
            break
        copies += [[index + shift for index in group] for group in known]
        left -= shifted
    if left or any(group not in copies for group in known):
        rest, size = [index for index in range(len(ordered)) if index not in members], len(known[0])
        copies = known + [rest[start : start + size] for start in range(0, len(rest), size)]
    return sorted(tuple(ordered[index] for index in group) for group in copies)


@functools.lru_cache(maxsize=1024)
def layout_of(devices: Devices, groups: tuple[Devices, ...]) -> Layout:
    position = {device: index for index, device in enumerate(sorted(devices))}
    members = [position[device] for group in completed(devices, groups) for device in group]
    return Layout(list(position), members, len(groups[0]))
