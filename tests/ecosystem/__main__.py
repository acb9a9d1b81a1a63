"""Runs each library's job on the device and on the CPU, in a process of its own."""

import argparse
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/ecosystem.md"
START, END = "<!-- results -->\n", "<!-- end of results -->\n"


def table(rows):
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in [rows[0], *(row.values() for row in rows)]]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:], ""])


def main():
    os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
    # TRL would otherwise report each trainer that is made.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from tests.ecosystem.jobs import JOBS, check

    parser = argparse.ArgumentParser(prog="python -m tests.ecosystem", description=__doc__)
    parser.add_argument(
        "jobs", nargs="*", help=f"of {', '.join(JOBS)}; with none, all run and {PAGE.name} is rewritten"
    )
    parser.add_argument("--no-docs", action="store_true", help=f"leave {PAGE.name} as it is")
    args = parser.parse_args()
    if unknown := [name for name in args.jobs if name not in JOBS]:
        parser.error(f"there is no job {unknown[0]!r}; choose from {', '.join(JOBS)}")

    rows, failed = [], []
    for name in args.jobs or JOBS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            if error := (row := process.submit(check, name)).exception():
                traceback.print_exception(error)
                failed.append(name)
            else:
                rows.append(row.result())
    if rows:
        print(table(rows))
    if failed:
        sys.exit(f"these jobs failed: {', '.join(failed)}")
    if not (args.jobs or args.no_docs):
        page = PAGE.read_text()
        PAGE.write_text(f"{page.partition(START)[0]}{START}\n{table(rows)}\n{END}{page.partition(END)[2]}")


if __name__ == "__main__":
    main()
