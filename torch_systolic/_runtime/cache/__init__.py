"""Where compiled programs are kept between runs, and which machines may share them."""

import atexit
import contextlib
import os
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple, Self

from torch_systolic import _C
from torch_systolic._host import environment
from torch_systolic._runtime.cache import shared

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_MEGACORE")
# What /proc/cpuinfo calls the processor's kind and features, on x86 and on Arm.
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")


class Settings(NamedTuple):
    enabled: bool
    folder: Path
    most_bytes: int
    shared_root: str | None
    shared_patience: int
    preloads: bool

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            environment.flag("TORCH_TPU_CACHE", default=True),
            _folder(),
            parse_size(environment.text("TORCH_TPU_CACHE_SIZE") or "5G", "TORCH_TPU_CACHE_SIZE"),
            _shared_root(),
            environment.integer("TORCH_TPU_SHARED_CACHE_TIMEOUT", default=10, least=1, most=3600),
            environment.flag("TORCH_TPU_CACHE_PRELOAD", default=True),
        )

    @property
    def is_folder_shared(self) -> bool:
        """Then it is used as the shared tier alone: trusted whoever can write to it, and never pruned."""
        root = (self.shared_root or "").removeprefix("file://")
        return os.path.isabs(root) and os.path.realpath(root) == os.path.realpath(self.folder)


def start(settings: Settings) -> None:
    """Call it once the plugin is loaded."""
    if not settings.enabled:
        return
    root = settings.shared_root
    _C.configure_cache(
        b"" if settings.is_folder_shared else os.fsencode(settings.folder),
        settings.most_bytes,
        os.fsencode(describe_machine()),
        shared.start_worker(root, settings.shared_patience) if root else None,
        os.fsencode(shared.without_secrets(root or "")),
    )
    if settings.preloads:
        atexit.register(_finish_preloading)
        _C.start_preloading(_describe_command())


def parse_size(size: str, name: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])I?)?B?", size.strip().upper())
    if not match:
        raise ValueError(f"{name} is {size!r}; give a size such as 500M or 20G")
    return min(int(float(match[1]) * _UNITS[match[2] or ""]), 1 << 62)


def describe_machine() -> str:
    """All that shapes an executable besides its program and options. It is part of every key."""
    lines = _C.plugin_fingerprint().splitlines()
    if _C.platform() == "cpu":
        # XLA splits loops by the number of cores.
        lines += [f"architecture: {platform.machine()}", f"cores: {len(os.sched_getaffinity(0))}", *_cpu_lines()]
    lines += [f"{name}: {_flags(value)}" for name in _COMPILER_VARIABLES if (value := environment.text(name))]
    return "\n".join(lines)


def _describe_command() -> str:
    """What tells runs that want the same programs. Only its hash is stored."""
    folder = ""
    # The working directory may have been deleted.
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    return ascii((folder, sys.orig_argv, environment.text("RANK")))


def _finish_preloading() -> None:
    if not _C.is_in_bad_fork():
        with contextlib.suppress(KeyboardInterrupt):
            _C.finish_preloading()


def _folder() -> Path:
    if chosen := environment.text("TORCH_TPU_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    # The XDG specification has a relative path ignored.
    base = environment.text("XDG_CACHE_HOME") or ""
    return Path(base if os.path.isabs(base) else os.path.abspath(os.path.expanduser("~/.cache")), "torch-systolic")


def _shared_root() -> str | None:
    root = environment.text("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT")
    return root if root is None or "://" in root else os.path.abspath(os.path.expanduser(root))


def _cpu_lines() -> list[str]:
    try:
        with open("/proc/cpuinfo") as info:
            first_core = info.read(1 << 14).partition("\n\n")[0]
    except OSError:
        return [f"host: {platform.node()}"]
    fields = (line.partition(":") for line in first_core.splitlines())
    return [f"cpu {name.strip()}:{value}" for name, _, value in fields if name.strip() in _CPU_FIELDS]


def _flags(value: str) -> str:
    """XLA reads its flags from a file if the variable names one."""
    return os.fsdecode(Path(value).read_bytes()) if os.path.isfile(value) and os.access(value, os.R_OK) else value
