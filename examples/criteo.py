"""Reading Criteo's click logs."""

import bz2
import csv
import gzip
import itertools
import lzma
import re
import sys
from pathlib import Path
from typing import NamedTuple

import common

COUNTS, IDS = 13, 26
OPENERS = {".bz2": bz2.open, ".gz": gzip.open, ".xz": lzma.open}

# pandas writes a column of integers with gaps as floats. "1.000" is refused, since it may mean a thousand.
WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(\.00?)?")
HEXADECIMAL = re.compile(r"(0x)?[0-9a-f]+", re.IGNORECASE)


class Sample(NamedTuple):
    label: int
    counts: list[int]  # 0 where there is none
    ids: list[int | None]


def read(path: Path, encoding: str, most: int) -> list[Sample]:
    if path.suffix.lower() in (".zip", ".zst", ".parquet", ".xlsx") or ".tar." in f"{path.name.lower()}.":
        sys.exit(f"{path} must be tab-separated text, plain or as {', '.join(OPENERS)}; unpack or convert it")
    samples = []
    with common.open_text(path, encoding, OPENERS.get(path.suffix.lower(), open)) as file:
        lines = csv.reader(file, delimiter="\t")
        for fields in itertools.islice((fields for fields in lines if any(map(str.strip, fields))), most):
            try:
                samples.append(parse([field.strip() for field in fields]))
            except ValueError as error:
                sys.exit(f"cannot read line {lines.line_num} of {path}: {error}")
    if not samples:
        sys.exit(f"{path} has no samples")
    return samples


def parse(fields: list[str]) -> Sample:
    if len(fields) != 1 + COUNTS + IDS:
        raise ValueError(
            f"it has {len(fields)} fields; separate a label, {COUNTS} counts and {IDS} hexadecimal ids with tabs, "
            "with no header and no column of row numbers"
        )
    if fields == list(map(str, range(len(fields)))):
        raise ValueError("it numbers the columns; remove this header, which pandas writes without header=False")
    if fields[0] not in ("0", "1", "0.0", "1.0"):
        raise ValueError(f"its label is {fields[0]!r}, not 0 or 1; if the line is a header, remove it")
    counts, ids = fields[1 : 1 + COUNTS], fields[1 + COUNTS :]
    return Sample(int(fields[0][0]), list(map(parse_count, counts)), list(map(parse_id, ids)))


def parse_count(field: str) -> int:
    if not (number := WHOLE_NUMBER.fullmatch(field or "0")):
        raise ValueError(f"the count {field!r} is not a whole number; write it as in 1310, or leave it empty")
    return int(number[1])


def parse_id(field: str) -> int | None:
    if field and not HEXADECIMAL.fullmatch(field):
        raise ValueError(f"the id {field!r} is not hexadecimal; keep ids as text, as in 68fd1e64, or leave it empty")
    return int(field, 16) if field else None
