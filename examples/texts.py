"""Samples to fine-tune on, in TRL's formats: those of a user's file, or generated ones."""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

import common

Sample = dict[str, Any]

# The first whose keys a line has is taken, and its other keys are ignored.
FORMATS = [("messages",), ("prompt", "completion"), ("text",)]
GOODS = ["apples", "bolts", "candles", "envelopes", "jars", "lemons", "nails", "pencils", "ropes", "towels"]


def orders(count: int = 160) -> list[Sample]:
    """Orders for one to five goods, each to be answered in a notation that no model knows beforehand."""
    source = random.Random(0)
    samples = []
    for _ in range(count):
        order = {name: source.randint(2, 40) for name in source.sample(GOODS, source.randint(1, 5))}
        asked = "Pack " + " and ".join(f"{number} {name}" for name, number in order.items()) + "."
        answer = "; ".join(f"{name}={number}" for name, number in order.items())
        samples.append(
            {"prompt": [{"role": "user", "content": asked}], "completion": [{"role": "assistant", "content": answer}]}
        )
    return samples


def read(path: Path, encoding: str) -> list[Sample]:
    """The paragraphs of a .txt file, or the lines of a .jsonl file."""
    kind = path.suffix.lower()
    if kind not in (".txt", ".jsonl"):
        sys.exit(f"{path} must be a .txt file of paragraphs, or a .jsonl file with a JSON object on each line")
    text = common.read_text(path, encoding)
    if kind == ".txt":
        samples = [{"text": paragraph.strip()} for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip()]
    else:
        samples = json_lines(text, path)
    if len(samples) < 2:
        unit = "paragraphs, with a blank line between them" if kind == ".txt" else "lines"
        sys.exit(f"{path} needs at least 2 {unit}, to train on and to hold out, but has {len(samples)}")
    return samples


def json_lines(text: str, path: Path) -> list[Sample]:
    samples: list[Sample] = []
    # splitlines() would also split at separators that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with common.or_exit(f"read line {number} of {path}"):
                samples.append(parse(line))
                if format_of(samples[-1]) != format_of(samples[0]):
                    raise ValueError(f"it has {format_of(samples[-1])}, but the first has {format_of(samples[0])}")
    return samples


def parse(line: str) -> Sample:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not a whole JSON object ({error.msg}, column {error.colno})") from None
    if not isinstance(record, dict):
        raise TypeError("it is not a JSON object; write one on each line")
    keys = next((keys for keys in FORMATS if all(key in record for key in keys)), None)
    if keys is None:
        raise ValueError(f'it needs "text", "messages", or "prompt" and "completion", but has {list(record)}')
    sample = {key: checked(key, record[key]) for key in keys}
    if len({type(value) for value in sample.values()}) > 1:
        raise ValueError('"prompt" and "completion" must both be strings or both be lists of messages')
    return sample


def checked(key: str, value: object) -> str | list[dict[str, str]]:
    if not (value.strip() if isinstance(value, str) else value):
        raise ValueError(f'"{key}" is empty')
    if isinstance(value, str) and key != "messages":
        return value
    if key == "text":
        raise ValueError('"text" must be a string')
    if not isinstance(value, list) or not all(map(is_message, value)):
        either = "" if key == "messages" else "a string or "
        raise ValueError(f'"{key}" must be {either}a list of objects with the strings "role" and "content"')
    return [{"role": message["role"], "content": message["content"]} for message in value]


def is_message(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def format_of(sample: Sample) -> str:
    return " and ".join(f'"{key}" as {"text" if isinstance(x, str) else "messages"}' for key, x in sample.items())


def opening(sample: Sample) -> str | list[dict[str, str]]:
    """What a model is given, to write the rest of the sample."""
    if "prompt" in sample:
        return sample["prompt"]
    if "messages" in sample:
        return sample["messages"][:-1] or sample["messages"]
    return " ".join(sample["text"].split(" ")[:8])[:80]
