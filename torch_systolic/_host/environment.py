"""The TORCH_TPU_* variables. An empty one counts as not set."""

import os
from collections.abc import Sequence


def text(name: str) -> str | None:
    return os.environ.get(name) or None


def items(name: str) -> list[str]:
    return [item.strip() for item in (text(name) or "").split(",") if item.strip()]


def choice(name: str, options: Sequence[str], default: str) -> str:
    value = (text(name) or default).strip().lower()
    if value not in options:
        raise ValueError(f"{name} is {os.environ[name]!r}; set it to one of {', '.join(options)}")
    return value


def flag(name: str, default: bool) -> bool:
    yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return choice(name, yes + no, "1" if default else "0") in yes


def integer(name: str, default: int, least: int, most: int) -> int:
    value = (text(name) or str(default)).strip()
    if not (value.isdecimal() and least <= int(value) <= most):
        raise ValueError(f"{name} is {value!r}; set it to a whole number from {least} to {most}")
    return int(value)
