"""What the examples share: options, reading files, ranks and the closing line."""

import argparse
import atexit
import codecs
import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist
from torch import Tensor

# With or without the byte order mark that Windows programs write.
UTF_8 = "utf-8-sig"


def whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number below 2**31")
    return int(text)


def positive(text: str) -> int:
    if whole(text) == 0:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more")
    return float(text)


def device(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device; try tpu or cpu") from None


def encoding(text: str) -> str:
    try:
        name = codecs.lookup(text).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding; try utf-8, utf-16 or cp1252") from None
    return UTF_8 if name == "utf-8" else name


def output_file(text: str) -> Path:
    """Checked before the work, so that none is lost for want of a folder."""
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}; name a file in a folder that exists")
    return path


def parser_for(description: str | None, *, steps: int, batch_size: int, rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", type=device, default="tpu", help="where to run")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the matmuls")
    parser.add_argument("--steps", type=whole, default=steps, help="training steps")
    parser.add_argument("--batch-size", type=positive, default=batch_size, help="samples in a step, over all ranks")
    parser.add_argument("--learning-rate", type=amount, default=rate, help="at its peak")
    parser.add_argument("--seed", type=whole, default=0, help="for weights, batches and sampling")
    return parser


def add_encoding_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", type=encoding, default="utf-8", help="of that file, such as cp1252 or utf-16")


def autocast(args: argparse.Namespace) -> torch.autocast:
    return torch.autocast(args.device.type, torch.bfloat16, enabled=args.dtype == "bfloat16")


@contextlib.contextmanager
def or_exit(what: str) -> Iterator[None]:
    """Turns a failure to read or fetch into one line. Each library has exception types of its own for that."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        sys.exit(f"cannot {what}: {' '.join(cause.split())[:300]}")


@contextlib.contextmanager
def open_text(path: Path, encoding: str, opener: Callable[..., IO[str]] = open) -> Iterator[IO[str]]:
    """Any failure to read the file, within the block too, ends the program with one line."""
    with or_exit(f"read {path}"), opener(path, "rt", encoding=encoding) as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            place = error.object[max(error.start - 20, 0) : error.end]
            name = encoding.removesuffix("-sig").upper()
            raise ValueError(
                f"it is not {name} text ({error.reason}, at the end of {place}); "
                "mend the file, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
            ) from None


def read_text(path: Path | None, encoding: str = UTF_8) -> str:
    """With no path, the Python documentation that ships with the interpreter."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    with open_text(path, encoding) as file:
        return file.read()


def join_ranks(args: argparse.Namespace) -> None:
    """Does nothing unless torchrun started this process."""
    if "WORLD_SIZE" in os.environ and not dist.is_initialized():
        dist.init_process_group("tpu_dist" if args.device.type == "tpu" else None)
        atexit.register(dist.destroy_process_group)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_share(batch: Tensor) -> Tensor:
    if len(batch) % ranks():
        sys.exit(f"--batch-size {len(batch)} must be a multiple of the {ranks()} ranks")
    return batch.chunk(ranks())[rank()]


def say(text: str) -> None:
    if rank() == 0:
        print(text, flush=True)


def say_closing_line(args: argparse.Namespace, speed: float, unit: str) -> None:
    line = f"{speed:,.{0 if speed >= 100 else 1}f} {unit}/s"
    if args.device.type == "tpu":
        stats = torch.tpu.stats()
        line += (
            f", {stats['compilations']} compilations in {stats['compile_seconds']:.1f} s,"
            f" {stats['disk_hits']} programs from the disk cache, {stats['executions']} executions,"
            f" {sum(stats['fallbacks'].values())} CPU fallbacks"
        )
    say(line)
