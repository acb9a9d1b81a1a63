"""The ranks of one group as their hosts know each other: through the store at first, and then through Gloo."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

# Gloo's tags for a meeting, and for the texts that may follow it.
_MEETING_TAG = 2**31 - 2
_TEXT_TAG = 2**31 - 1
_MOST_RANKS_LISTED = 8


def digest(text: str) -> int:
    """The same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def listed(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:_MOST_RANKS_LISTED]))
    rest = f" and {len(ranks) - _MOST_RANKS_LISTED} more" if len(ranks) > _MOST_RANKS_LISTED else ""
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}{rest}"


class Peers:
    """Until `connect`, there are no others to ask, and each answers as this rank does."""

    def __init__(self, name: str, rank: int, global_ranks: Sequence[int], timeout: timedelta) -> None:
        self.name = f"process group {name}"
        self.rank = rank
        self.size = len(global_ranks)
        self.global_ranks = tuple(global_ranks)
        self.timeout = timeout
        self.gloo: dist.ProcessGroup | None = None

    def introduce(self, store: Store, text: str) -> list[str]:
        """Gives every rank's text, once all have arrived."""
        keys = [f"introduction/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], text)
        try:
            store.wait(keys, self.timeout)
        except RuntimeError:
            absent = [rank for rank, key in zip(self.global_ranks, keys, strict=True) if not store.check([key])]
            if absent:
                raise dist.DistStoreError(
                    f"{listed(absent)} did not join {self.name} within {self.timeout.total_seconds():g} s. "
                    "Every rank must call init_process_group and new_group, in the same order"
                ) from None
        return [value.decode() for value in store.multi_get(keys)]

    def connect(self, store: Store) -> None:
        with self.naming("connecting"):
            backend = dist.ProcessGroupGloo(store, self.rank, self.size, self.timeout)
        self.gloo = dist.ProcessGroup(store, self.rank, self.size)
        self.gloo._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
        self.gloo._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    @contextlib.contextmanager
    def naming(self, what: str) -> Iterator[None]:
        """Gloo's own errors name only a socket."""
        try:
            yield
        except RuntimeError as error:
            raise dist.DistBackendError(
                f"{what} in {self.name} failed on rank {self.global_ranks[self.rank]}. Most likely another rank has "
                f"died, raised, or not made the same call within {self.timeout.total_seconds():g} s. Gloo says: {error}"
            ) from None

    def agree(self, what: str, detail: str = "", *, fingerprint: int | None = None, remedy: str = "") -> None:
        """Waits for all ranks. Raises on each of them unless all say the same."""
        self._meet(what, detail, 0, digest(what + detail) if fingerprint is None else fingerprint, remedy)

    def largest(self, what: str, value: int) -> int:
        return self._meet(what, "", value, digest(what))

    def share(self, what: str, text: str) -> list[str]:
        """Gives every rank's text."""
        return self._texts(what, text, self.largest(what, len(text.encode())))

    def differences(self, what: str, numbers: list[int]) -> list[bool]:
        """Where the ranks' lists differ. If their lengths do, that is everywhere."""
        if self.largest(what, len(numbers)) != -self.largest(what, -len(numbers)):
            return [True] * len(numbers)
        extremes = self._maxima(what, [*numbers, *(-number for number in numbers)], torch.int64, _TEXT_TAG)
        return [high != -low for high, low in zip(extremes, extremes[len(numbers) :], strict=False)]

    def _meet(self, what: str, detail: str, value: int, fingerprint: int, remedy: str = "") -> int:
        claim = f"{what} {detail}".strip()
        # Gloo ends the process when a message is longer than its receiver expects, so every meeting starts alike.
        header = [fingerprint, -fingerprint, len(claim.encode()), value]
        highest, negated_lowest, length, value = self._maxima(what, header, torch.int64, _MEETING_TAG)
        if highest == -negated_lowest:
            return value
        claims: dict[str, list[int]] = {}
        for rank, text in zip(self.global_ranks, self._texts(what, claim, length), strict=True):
            claims.setdefault(text, []).append(rank)
        lines = [f"  {listed(ranks)}: {text}" for text, ranks in list(claims.items())[:_MOST_RANKS_LISTED]]
        remedy = remedy or "Every rank must call the same collectives in the same order, with matching tensors"
        raise dist.DistBackendError("\n".join([f"the ranks of {self.name} disagree:", *lines, remedy]))

    def _texts(self, what: str, text: str, length: int) -> list[str]:
        if self.gloo is None:
            return [text] * self.size
        rows = b"".join((text.encode() if one == self.rank else b"").ljust(length, b"\0") for one in range(self.size))
        rows = bytes(self._maxima(what, list(rows), torch.uint8, _TEXT_TAG))
        return [rows[i * length : (i + 1) * length].rstrip(b"\0").decode() for i in range(self.size)]

    def _maxima(self, what: str, values: list[int], dtype: torch.dtype, tag: int) -> list[int]:
        """Takes log2(n) rounds, where Gloo's ring would take 2n."""
        if self.gloo is None:
            return values
        with self.naming(what), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            known = torch.tensor(values, dtype=dtype, device="cpu")
            for distance in (1 << shift for shift in range((self.size - 1).bit_length())):
                heard = torch.empty_like(known)
                receiving = self.gloo.recv([heard], (self.rank - distance) % self.size, tag)
                sending = self.gloo.send([known], (self.rank + distance) % self.size, tag)
                receiving.wait(self.timeout)
                sending.wait(self.timeout)
                known = torch.maximum(known, heard)
            return known.tolist()
