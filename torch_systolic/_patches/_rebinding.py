"""Replaces a function that other modules may have imported by name."""

import sys
from types import ModuleType


def rebind(original: object, replacement: object) -> None:
    """Replaces a global in every module, since those that were imported before torch hold the original already."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Plain attribute access would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            names.update({name: replacement for name, value in list(names.items()) if value is original})
