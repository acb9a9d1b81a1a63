"""Finding libtpu, and the environment that it reads as it loads."""

import importlib.util
import os
from pathlib import Path

from torch_systolic._host import environment
from torch_systolic._host.detection import Chips

INSTALL = 'install the extra `tpu`: pip install "torch-systolic[tpu]"'
NO_AUTHENTICATION = "slicebuilder_use_insecure_grpc"
_LAUNCH_BARRIER = "xla_tpu_use_enhanced_launch_barrier"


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


def is_installed() -> bool:
    """A TPU_LIBRARY_PATH counts even if it is wrong, so that its user is told."""
    return bool(environment.text("TPU_LIBRARY_PATH") or file_in_package("libtpu", "libtpu.so"))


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


def visible() -> list[str]:
    """The PCI entries that libtpu is told to take. None listed means all."""
    return environment.items("TPU_VISIBLE_CHIPS") or environment.items("TPU_VISIBLE_DEVICES")


def visible_entries(chips: Chips) -> int:
    return min(chips.usable, len(visible()) or chips.usable)


def prepare_to_run(chips: Chips, has_peers: bool) -> list[str]:
    """Returns what the user should be told. A TPU VM needs its metadata, so that is not skipped."""
    if chips.generation.name == "v4":
        os.environ.setdefault("TPU_MEGACORE", "megacore_dense")
    # Our jobs stay within one slice, and libtpu would wait for the others.
    if any(name.startswith("MEGASCALE_") for name in os.environ):
        os.environ.setdefault("SKIP_MEGASCALE_PJRT_CLIENT", "true")
    flags, notices = os.environ.get("LIBTPU_INIT_ARGS", "").split(), []
    # The barrier hangs processes that launch different programs, as eager ones do.
    barriers = [flag for flag in flags if _name_of(flag) == _LAUNCH_BARRIER]
    if has_peers and any(map(_is_on, barriers)):
        flags, barriers = [flag for flag in flags if flag not in barriers], []
        notices.append(
            f"LIBTPU_INIT_ARGS had --{_LAUNCH_BARRIER} on, as `import jax` leaves it. It hangs ranks that launch "
            "different programs, so it is now off"
        )
    if not barriers:
        flags.append(f"--{_LAUNCH_BARRIER}=false")
    if NO_AUTHENTICATION in map(_name_of, flags):
        flags = _with_optional(NO_AUTHENTICATION, flags)
    os.environ["LIBTPU_INIT_ARGS"] = " ".join(flags)
    return notices


def authenticates_peers() -> bool:
    ours = [flag for flag in os.environ.get("LIBTPU_INIT_ARGS", "").split() if _name_of(flag) == NO_AUTHENTICATION]
    return not (ours and _is_on(ours[-1]))


def _name_of(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].removeprefix("no")


def _is_on(flag: str) -> bool:
    name, _, value = flag.lstrip("-").partition("=")
    return not name.startswith("no") and value.lower() not in ("false", "f", "no", "n", "0")


def _with_optional(name: str, flags: list[str]) -> list[str]:
    """libtpu ends the process over a flag that it lacks, unless --undefok lists it."""
    lists = [flag for flag in flags if flag.startswith("--undefok=")]
    names = [one for flag in lists for one in flag.partition("=")[2].split(",") if one]
    return [*(flag for flag in flags if flag not in lists), f"--undefok={','.join(dict.fromkeys([*names, name]))}"]


def prepare_to_compile() -> None:
    """For a process that will use no chip."""
    skip_metadata_server()
    # The host-wide lock is for chips, and would let only one process compile.
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
