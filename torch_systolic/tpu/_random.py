"""Seeds and generator state. None of these loads the plugin."""

from collections.abc import Iterable

import torch

from torch_systolic import _C
from torch_systolic._host import availability
from torch_systolic.tpu._devices import DeviceLike, device_count, index_of, named_devices


def _generator(device: DeviceLike = None) -> torch.Generator:
    return _generator_at(availability.real_index(index_of(device)))


def _generator_at(index: int) -> torch.Generator:
    if not 0 <= index < _index_count():
        raise RuntimeError(f"there is no device tpu:{index}; torch.tpu.device_count() is {device_count()}")
    return _C.default_generator(index)


def _index_count() -> int:
    # Until its first use a rank counts its host's devices, and a state that it saved then must be taken back later.
    return max(len(named_devices()), availability.torchrun_number("LOCAL_WORLD_SIZE"), 1)


def generators() -> tuple[torch.Generator, ...]:
    """The default one of each device, by index."""
    return tuple(map(_generator, range(_index_count())))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    _C.seed_default_generators(int(seed) % 2**64)


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = "tpu") -> torch.Tensor:
    """The seed and the number of draws since, as 16 bytes."""
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "tpu") -> None:
    # A checkpoint loaded with map_location="tpu" brings the state to the device.
    _generator(device).set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [_generator_at(index).get_state() for index in named_devices() or [0]]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        _generator_at(index).set_state(state.cpu())
