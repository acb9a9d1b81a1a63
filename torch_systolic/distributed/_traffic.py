"""What the collectives of a program move."""

import math
import re
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r'^ *%\d+ = "stablehlo\.(?P<kind>all_reduce|all_gather|reduce_scatter|all_to_all)"\(.*?'
    r"replica_groups = dense<[^>]*> : tensor<\d+x(?P<size>\d+)xi64>\} : "
    r"\(tensor<(?P<shape>(?:\d+x)*)(?P<dtype>\w+)>\)",
    re.MULTILINE | re.DOTALL,
)


class Traffic(NamedTuple):
    # "all_reduce", "all_gather", "reduce_scatter" or "all_to_all".
    kind: str
    group_size: int
    # The size of the whole tensor: an all_gather's result, and any other's input.
    bytes: int

    @property
    def bytes_sent(self) -> int:
        """The least that each device must send, which a ring achieves."""
        return (2 if self.kind == "all_reduce" else 1) * self.bytes * (self.group_size - 1) // self.group_size


def traffic_of(stablehlo: str) -> list[Traffic]:
    """One entry for each collective of a program that the device has printed, in the program's order."""
    found = []
    for match in _COLLECTIVE.finditer(stablehlo):
        kind, size = match["kind"], int(match["size"])
        count = math.prod(map(int, match["shape"].split("x")[:-1])) * (size if kind == "all_gather" else 1)
        bits = int(re.findall(r"\d+", match["dtype"])[0])
        found.append(Traffic(kind, size, count * max(bits // 8, 1)))
    return found
