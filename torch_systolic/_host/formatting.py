"""Sizes and lists of fields, for people to read."""

from collections.abc import Mapping


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def print_fields(fields: Mapping[str, object], indent: str = "") -> None:
    width = max(map(len, fields), default=0)
    for name, value in fields.items():
        # A path may hold bytes that are no text.
        print(f"{indent}{name:{width}}  {value}".encode(errors="backslashreplace").decode())


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
