"""Has `init_process_group` wait for nobody. PyTorch lets a package add a way to meet, but not replace `env://`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._C._distributed_c10d import HashStore, Store
from torch.distributed.rendezvous import _rendezvous_handlers


@contextlib.contextmanager
def alone_as_rank_zero(world_size: int) -> Iterator[None]:
    def meet(url: str, **options: Any) -> Iterator[tuple[Store, int, int]]:
        yield HashStore(), 0, world_size

    usual = dict(_rendezvous_handlers)
    _rendezvous_handlers.update(dict.fromkeys(usual, meet))
    try:
        yield
    finally:
        _rendezvous_handlers.update(usual)
