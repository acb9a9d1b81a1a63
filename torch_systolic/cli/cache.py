"""Show, clear or prune the cache of compiled programs.

All three are safe while other processes use the cache. None changes the shared tier.
"""

import argparse
import math
import os

from torch_systolic import _C
from torch_systolic._host import formatting
from torch_systolic._runtime import cache
from torch_systolic._runtime.cache import shared
from torch_systolic.cli._errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("info", help="show where the cache is and how much it holds")
    actions.add_parser("clear", help="remove every entry")
    prune = actions.add_parser("prune", help="remove the entries that were used longest ago")
    prune.add_argument("--size", help="how much may stay, such as 500M (default: TORCH_TPU_CACHE_SIZE)")
    prune.add_argument("--days", type=float, default=math.inf, help="also remove what has not been used for this long")


def run(arguments: argparse.Namespace) -> int:
    try:
        settings = cache.Settings.from_environment()
        if arguments.action == "info":
            formatting.print_fields(describe())
        elif arguments.action == "clear":
            _prune(settings, 0, math.inf)
        else:
            most_bytes = settings.most_bytes if arguments.size is None else cache.parse_size(arguments.size, "--size")
            _prune(settings, most_bytes, arguments.days)
    except ValueError as error:
        raise CommandError(str(error), status=2) from None
    return 0


def describe() -> dict[str, object]:
    settings = cache.Settings.from_environment()
    fields: dict[str, object] = {
        "folder": settings.folder,
        "state": "on" if settings.enabled else "off, by TORCH_TPU_CACHE",
    }
    if settings.shared_root:
        fields["shared tier"] = shared.without_secrets(settings.shared_root)
    if settings.is_folder_shared:
        return fields
    try:
        entries, size = _C.cache_usage(os.fsencode(settings.folder)) if os.path.exists(settings.folder) else (0, 0)
        fields |= {
            "entries": entries,
            "size": f"{formatting.size(size)} of at most {formatting.size(settings.most_bytes)}",
        }
    except RuntimeError as error:
        fields["state"] = f"not used: {error}"
    return fields


def _prune(settings: cache.Settings, most_bytes: int, most_idle_days: float) -> None:
    if not most_idle_days >= 0:
        raise ValueError(f"--days is {most_idle_days}; give a number of days, 0 or more")
    if settings.is_folder_shared:
        raise CommandError(f"{settings.folder} is the shared tier, which this command leaves alone")
    entries = size = 0
    if os.path.exists(settings.folder):
        try:
            entries, size = _C.prune_cache(os.fsencode(settings.folder), most_bytes, most_idle_days * 86400)
        except RuntimeError as error:
            raise CommandError(f"cannot change {settings.folder}: {error}") from None
    print(f"removed {entries} {'entry' if entries == 1 else 'entries'}, {formatting.size(size)}")
