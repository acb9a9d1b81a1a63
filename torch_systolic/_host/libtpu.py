"""Finding libtpu, and the environment that it reads as it loads."""

import importlib.util
import os
from pathlib import Path

from torch_systolic._host import environment
from torch_systolic._host.detection import Chips

INSTALL = 'install the extra `tpu`: pip install "torch-systolic[tpu]"'
_LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


class MissingLibtpuError(RuntimeError):
    pass


def file_in_package(package: str, name: str) -> str | None:
    """Finds a file without importing its package."""
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        spec = None
    paths = (Path(folder, name) for folder in (spec and spec.submodule_search_locations) or [])
    return next((str(path) for path in paths if path.is_file()), None)


def library_path() -> str:
    if chosen := environment.text("TPU_LIBRARY_PATH"):
        if not Path(chosen).is_file():
            raise MissingLibtpuError(f"TPU_LIBRARY_PATH is {chosen!r}, which is no file; unset it and {INSTALL}")
        return str(Path(chosen).resolve())
    if path := file_in_package("libtpu", "libtpu.so"):
        return path
    raise MissingLibtpuError(f"libtpu is not installed; {INSTALL}")


def skip_metadata_server() -> None:
    """libtpu asks Google Cloud's metadata server about its chips, and can hang where there is none."""
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"


def visible_chips(chips: Chips) -> int:
    """How many of the host's chips libtpu will take."""
    listed = environment.text("TPU_VISIBLE_CHIPS") or environment.text("TPU_VISIBLE_DEVICES")
    return min(chips.usable, len(listed.split(","))) if listed else chips.usable


def prepare_to_run(chips: Chips) -> None:
    """Leaves alone whatever the user or the launcher has set. A TPU VM needs its metadata, so that is not skipped."""
    if chips.generation.name == "v4":
        os.environ.setdefault("TPU_MEGACORE", "megacore_dense")
    # Given one chip of several, libtpu would still wait for the processes that hold the others.
    if visible_chips(chips) == 1 < chips.usable:
        os.environ.setdefault("TPU_CHIPS_PER_PROCESS_BOUNDS", "1,1,1")
        os.environ.setdefault("TPU_PROCESS_BOUNDS", "1,1,1")
    # The barrier hangs processes that launch different programs, as eager ones do.
    flags = os.environ.get("LIBTPU_INIT_ARGS", "")
    if _LAUNCH_BARRIER not in flags:
        os.environ["LIBTPU_INIT_ARGS"] = f"{flags} {_LAUNCH_BARRIER}=false".strip()


def prepare_to_compile() -> None:
    """For a process that will use no chip."""
    skip_metadata_server()
    # The host-wide lock is for chips, and would let only one process compile.
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
