"""Fuzzes the device against the CPU. With no --seed it resumes an unfinished run, or else starts from fresh seeds."""

import argparse
import collections
import os
import secrets
import sys
from pathlib import Path

from tests.conformance.__main__ import QUICK_COMPILE_FLAGS
from tests.fuzz.isolation import findings
from tests.fuzz.meshes import DEVICES
from tests.fuzz.progress import Progress

PROGRAMS_PER_SAVE = 100


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=5000, help="how many a new run checks")
    parser.add_argument("--seed", type=int, help="the first program's seed; the others follow it")
    parser.add_argument("--mesh", action="store_true", help="shard the programs' tensors over meshes")
    parser.add_argument("--quick", action="store_true", help="turn off LLVM's optimiser and the fusion emitters")
    parser.add_argument("--folder", type=Path, help="for the progress and the failures: build/fuzz or build/fuzz-mesh")
    parser.add_argument("--no-shrink", action="store_true", help="print failing programs whole")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    options.folder = options.folder or Path("build/fuzz-mesh" if options.mesh else "build/fuzz")
    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.folder / "progress.json"
    if options.seed is not None:
        progress = Progress(options.seed, options.programs, options.mesh)
    else:
        progress = Progress.unfinished(path) or Progress(secrets.randbelow(10**12), options.programs, options.mesh)
    progress.save(path)
    # The child process, which runs the programs, inherits these.
    if progress.on_mesh:
        os.environ["TORCH_TPU_CPU_DEVICES"] = str(DEVICES)
    if options.quick:
        # A newer XLA has only the fusion emitters, and ends at a flag that it does not know.
        is_other_plugin = os.environ.get("TORCH_TPU_PLATFORM", "cpu") != "cpu"
        flags = [flag for flag in QUICK_COMPILE_FLAGS.split() if not (is_other_plugin and "emitters" in flag)]
        os.environ["XLA_FLAGS"] = f"{' '.join(flags)} {os.environ.get('XLA_FLAGS', '')}"
    counts = collections.Counter(progress.counts)
    while seeds := progress.next_seeds(PROGRAMS_PER_SAVE):
        print(f"Seeds {seeds[0]} to {seeds[-1]}, after {progress.done} of {progress.count} programs", flush=True)
        for finding in findings(seeds, counts, shrinks=not options.no_shrink, on_mesh=progress.on_mesh):
            print(finding, flush=True)
            (options.folder / f"seed_{finding.seeds[0]}.py").write_text(str(finding))
            progress.faults.append(str(finding).splitlines()[0])
        progress.done += len(seeds)
        progress.counts = dict(counts)
        progress.save(path)
    mix = ", ".join(f"{name}: {count}" for name, count in counts.items())
    print(*progress.faults, f"{len(progress.faults)} failed from seed {progress.first_seed}. {mix}", sep="\n")
    return 1 if progress.faults else 0


if __name__ == "__main__":
    # No program comes again, so they would only push others out of the user's cache.
    os.environ.setdefault("TORCH_TPU_CACHE", "0")
    sys.exit(main())
