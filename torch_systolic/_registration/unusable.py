"""What `torch.tpu` is where the device could not be registered."""

from types import ModuleType
from typing import NoReturn


class Unusable(ModuleType):
    """Stands in for `torch.tpu`. It answers what PyTorch asks of every device, and raises the reason for the rest."""

    def __init__(self, reason: str) -> None:
        super().__init__("torch.tpu", reason)
        self._reason = reason

    def is_available(self) -> bool:
        return False

    def device_count(self) -> int:
        return 0

    def manual_seed_all(self, seed: int) -> None:
        """There is no generator to seed."""

    def _is_in_bad_fork(self) -> bool:
        return False

    def _lazy_init(self) -> NoReturn:
        raise RuntimeError(self._reason)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"torch.tpu has no {name!r}, because {self._reason}")
