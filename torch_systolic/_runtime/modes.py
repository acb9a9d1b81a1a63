"""Switches that change how ops run. Each holds for the whole process."""

import contextlib
import enum
import functools
from collections.abc import Collection, Iterator

from torch_systolic import _C
from torch_systolic._host import environment
from torch_systolic._runtime.setting import Setting


class EagerMode(enum.Enum):
    DEFER_AND_FUSE = 0
    """Ops are recorded, and run together when a value is needed. The default."""
    DEFER_NEVER = 1
    """Each op is a program of its own. For debugging."""
    DEFER_NEVER_AND_LAUNCH_BLOCKING = 2
    """The same, and the host waits for each op, so that every error is raised at its own line."""

    def __call__(self, mode: "EagerMode") -> contextlib.AbstractContextManager[None]:
        """`torch.tpu.eager_mode` reads as the current mode, and calling that gives the block."""
        return eager_mode(mode)


class Precision(enum.Enum):
    """How many bfloat16 passes a TPU spends on a float32 matmul or convolution: 1, 3 or 6."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


_eager_mode = Setting(EagerMode.DEFER_AND_FUSE.value, lambda stack: _C.set_eager_mode(stack[-1]))
_precision: Setting[int | None] = Setting(None, lambda stack: _C.override_precision(stack[-1]))
_index_checks = Setting(True, lambda stack: _C.set_check_indices(stack[-1]))
_shared_blocks = Setting(True, lambda stack: _C.set_shares_blocks(stack[-1]))
_size_buckets = Setting(True, lambda stack: _C.set_size_buckets(stack[-1]))


def _disable_features(stack: list[frozenset[str]]) -> None:
    names = frozenset[str]().union(*stack)
    _C.disable_features(list(names))
    _disabled_now[:] = [names]


_disabled = Setting(frozenset[str](), _disable_features)
# One item, so that another thread sees all of a change or none.
_disabled_now = [frozenset[str]()]


@functools.cache
def apply_environment() -> None:
    """Once, and before the first call below, so that what the program asks for wins."""
    if environment.flag("TORCH_TPU_LAUNCH_BLOCKING", default=False):
        _eager_mode.set(EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING.value)
    _index_checks.set(environment.flag("TORCH_TPU_CHECK_INDICES", default=True))
    _shared_blocks.set(environment.flag("TORCH_TPU_SHARED_BLOCKS", default=True))
    _size_buckets.set(environment.flag("TORCH_TPU_SIZE_BUCKETS", default=True))
    _disabled.set(_known_features(environment.items("TORCH_TPU_DISABLE"), "TORCH_TPU_DISABLE"))
    _C.set_patches_cpu_plugin(environment.flag("TORCH_TPU_PATCH_CPU_PLUGIN", default=True))


def _known_features(names: Collection[str], source: str) -> frozenset[str]:
    known = _C.feature_names()
    for name in names:
        if name not in known:
            raise ValueError(f"{source} names {name!r}, which is no feature; they are {', '.join(known)}")
    return frozenset(names)


def _number_of(member: enum.Enum, kind: type[enum.Enum]) -> int:
    if not isinstance(member, kind):
        raise TypeError(
            f"expected one of torch.tpu.{kind.__name__}.{{{', '.join(kind.__members__)}}} but got {member!r}"
        )
    return int(member.value)


def get_eager_mode() -> EagerMode:
    apply_environment()
    return EagerMode(_C.eager_mode())


def set_eager_mode(mode: EagerMode) -> contextlib.AbstractContextManager[object]:
    """Sets the mode at once. Used in a `with` statement, it sets it back when the block ends."""
    apply_environment()
    return _eager_mode.set(_number_of(mode, EagerMode))


@contextlib.contextmanager
def eager_mode(mode: EagerMode) -> Iterator[None]:
    """Sets the mode inside a `with` block. `torch.tpu.eager_mode` is also the current mode, and can be assigned."""
    with set_eager_mode(mode):
        yield


def get_precision() -> Precision:
    """What a matmul recorded now would use."""
    return Precision(_C.matmul_precision())


@contextlib.contextmanager
def precision(level: Precision) -> Iterator[None]:
    """Overrides `torch.set_float32_matmul_precision` for the ops that are recorded inside a `with` block."""
    with _precision.block(_number_of(level, Precision)):
        yield


def index_checks(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Turns the check of index values on or off. Unchecked, a bad index is clamped in a read and dropped in a write."""
    apply_environment()
    return _index_checks.block(enabled)


def shared_blocks(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Turns on or off the compiling of repeated blocks once, for the programs that run inside a `with` block."""
    apply_environment()
    return _shared_blocks.block(enabled)


def size_buckets(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Turns the padding of changing sizes on or off, for the programs that run inside a `with` block."""
    apply_environment()
    return _size_buckets.block(enabled)


def disabled(*features: str) -> contextlib.AbstractContextManager[None]:
    """Turns off features that no TPU compiler has seen, for the ops that are recorded and run inside a `with` block.

    `TORCH_TPU_DISABLE` does the same for a whole process. The page "Running on TPUs" lists the features.
    """
    apply_environment()
    return _disabled.block(_known_features(features, "torch.tpu.disabled()"))


def is_enabled(feature: str) -> bool:
    apply_environment()
    return feature not in _disabled_now[0]
