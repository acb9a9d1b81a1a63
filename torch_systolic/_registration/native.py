"""Loads the glue that was built for the running PyTorch."""

import importlib
import re
import sys
import warnings
from pathlib import Path
from types import ModuleType

import torch

_REBUILD = "build it for this one with `pip install --force-reinstall --no-deps --no-build-isolation` and its source"


def load() -> ModuleType:
    # PyTorch's C++ ABI changes with every series, and a library built for another can crash as it loads.
    built = {library.parent.name: library.parent for library in Path(__file__).parents[1].glob("_glue/*/_C.*.so")}
    if not built:
        raise ImportError("this copy of torch-systolic has not been built; run `make build` or `pip install .`")
    running = str(torch.__version__).partition("+")[0]
    folder = built.get(re.sub(r"^(\d+\.\d+)\.\d+$", r"\1", running))
    if folder is None:
        raise ImportError(
            f"torch-systolic was built for PyTorch {', '.join(sorted(built))} but this is {running}; "
            f"install a version that it supports, or {_REBUILD}"
        )
    sys.modules["torch_systolic"].__path__.insert(0, str(folder))
    native = importlib.import_module("torch_systolic._C")
    if not native.is_optimised:
        warnings.warn("this torch-systolic was built without optimisation, and is slow", stacklevel=1)
    return native
