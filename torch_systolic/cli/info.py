"""Print versions, the plugin, its devices and the cache's state, for a bug report."""

import argparse
import importlib.metadata
import os
import platform

import torch

import _torch_systolic_autoload as autoload
import torch_systolic
from torch_systolic._host import formatting
from torch_systolic._runtime.cache import shared
from torch_systolic.cli import cache

_VARIABLE_PREFIXES = ("TORCH_TPU_", "TPU_", "XLA_", "LIBTPU_")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    status = 0
    sections = {"Versions": _versions, "Device": _device, "Cache": cache.describe, "Environment": _variables}
    for title, describe in sections.items():
        print(title, flush=True)
        try:
            fields = describe()
        except Exception as error:  # noqa: BLE001  (the report matters most when something is broken)
            fields, status = {"error": error}, 1
        formatting.print_fields(fields, indent="  ")
    return status


def _versions() -> dict[str, object]:
    return {
        "torch-systolic": torch_systolic.__version__,
        "torch": torch.__version__,
        **{name: _version_of(name) for name in ("xla-cpu-pjrt", "libtpu", "fsspec")},
        "python": platform.python_version(),
        "system": platform.platform(),
    }


def _version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _device() -> dict[str, object]:
    torch.empty(0, device="tpu")
    from torch_systolic import _C
    from torch_systolic._host import plugins

    lines = (line.partition(": ") for line in _C.plugin_fingerprint().splitlines())
    return {
        "plugin": plugins.choose_plugin().path,
        **{name: value for name, _, value in lines},
        "devices": _C.device_count(),
        "import torch": _on_import(),
    }


def _on_import() -> str:
    """What `import torch` alone does about the device."""
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "does not register it, since TORCH_DEVICE_BACKEND_AUTOLOAD is off. `import torch_systolic` does"
    if autoload.cuda_comes_first():
        return "does not register it, since CUDA is usable. `import torch_systolic` or set TORCH_TPU_PLATFORM"
    return "registers it"


def _variables() -> dict[str, object]:
    names = sorted(name for name in os.environ if name.startswith(_VARIABLE_PREFIXES))
    return {name: shared.without_secrets(os.environ[name]) for name in names}
