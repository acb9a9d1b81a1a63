"""Runs PyTorch's op and module samples on the device and compares them with the CPU.

Prints a line for each result that known_failures.toml does not predict, and exits with 1 if there is any.
"""

import argparse
import collections
import fnmatch
import functools
import gc
import os
import pathlib
import random
import sys
import warnings

from tests.conformance.known import KNOWN, expected_outcome, is_surprise
from tests.conformance.results import ANY_DTYPE, CHECKS, DTYPES, MESH_DEVICES, Store, Task
from tests.conformance.workers import run_in_workers

ROOT = pathlib.Path(__file__).parents[2]
# Tiny samples spend their time in code generation. These leave XLA's passes over the program as they are.
QUICK_COMPILE_FLAGS = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_use_fusion_emitters=false"
    " --xla_cpu_parallel_codegen_split_count=1"
)


def _list_of(choices):
    def parse(text):
        items = choices if text == "all" else text.split(",")
        if unknown := [item for item in items if item not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of all, {', '.join(choices)}")
        return items

    return parse


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    add = parser.add_argument
    add("--ops", default="*", help="entries, with wildcards: 'add,nn.functional.*,nn.Linear'; '!name' leaves one out")
    add("--dtypes", type=_list_of(DTYPES), default=["float32"], help="default float32; or all")
    add("--checks", type=_list_of(CHECKS), default=["values"], help=f"default values; or all: {','.join(CHECKS)}")
    add("--max-samples", type=int, metavar="N", help="a seeded choice of at most N samples for each check")
    add("--slice", type=int, metavar="N", help="a seeded choice of N pairs of an entry and a dtype")
    add("--known", action="store_true", help="only what known_failures.toml lists")
    add("--resume", action="store_true", help="skip what the results file already has")
    add("--failed", action="store_true", help="only what the results file has as an unexpected result")
    add("--show", action="store_true", help="run nothing, and print what the results file has")
    add("--docs", action="store_true", help="afterwards, write docs/ops.md from the results file")
    add("--strides", action="store_true", help="also print results whose strides are not the CPU's")
    add("--verbose", "-v", action="store_true", help="print several failing samples for each check")
    add("--quick", action="store_true", help="turn off LLVM's optimiser, the fusion emitters and size buckets")
    add("--mesh", action="store_true", help="shard the samples' inputs at random; --docs then writes just that section")
    add("--results", type=pathlib.Path, help="the results file: build/conformance.jsonl or conformance-mesh.jsonl")
    add("--jobs", "-j", type=int, default=1, help="worker processes")
    add("--timeout", type=float, default=900, help="seconds after which one check of one entry counts as hung")
    return parser


def _matching(names, patterns):
    chosen = set()
    for pattern in patterns.split(","):
        matches = fnmatch.filter(names, pattern.removeprefix("!"))
        if not matches:
            print(f"no entry of op_db or module_db matches {pattern!r}", file=sys.stderr)
        chosen = chosen - set(matches) if pattern.startswith("!") else chosen | set(matches)
    return [name for name in names if name in chosen]


def _groups(entries, options):
    """The tasks that the options ask for, by entry and dtype."""
    names = _matching(list(entries), options.ops)
    groups = [
        [Task(name, dtype, check) for check in options.checks if (check == "errors") == (dtype == ANY_DTYPE)]
        for dtype in [*options.dtypes, ANY_DTYPE]
        for name in names
        if entries[name].supports(dtype)
    ]
    groups = [group for group in groups if group]
    return random.Random(0).sample(groups, min(options.slice, len(groups))) if options.slice else groups


def _is_wanted(task, stored, options):
    if options.known and not any(known.covers(task) for known in KNOWN):
        return False
    if options.failed:
        return stored is not None and is_surprise(stored)
    if options.resume and stored is not None:
        return not stored.complete and stored.samples + stored.refused_by_cpu < (options.max_samples or sys.maxsize)
    return True


def _print(result, options):
    name = " ".join(result.task)
    if is_surprise(result):
        if result.failures:
            for problem in result.problems if options.verbose else result.problems[:1]:
                print(f"FAIL {name} {result.failures}/{result.samples} {problem}", flush=True)
        elif expected_outcome(result.task) == "native":
            print(f"FALLBACK {name}: {' '.join(result.fallbacks)}", flush=True)
        else:
            print(f"FIXED {name}: now {result.outcome}; update known_failures.toml", flush=True)
    if options.strides and result.stride_difference:
        print(f"STRIDES {name} {result.stride_difference}", flush=True)


def main():
    options = _parser().parse_args()
    if options.quick:
        os.environ["XLA_FLAGS"] = f"{QUICK_COMPILE_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
        # Samples of one op differ in their sizes, which would be taken for a loop whose sizes keep changing.
        os.environ["TORCH_TPU_SIZE_BUCKETS"] = "0"
    if options.mesh:
        os.environ["TORCH_TPU_CPU_DEVICES"] = str(MESH_DEVICES)
    # The workers are the parallelism, and a thread pool would not survive the fork.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("TORCH_TPU_CACHE_DIR", str(ROOT / "build/conformance-cache"))
    warnings.simplefilter("ignore")
    # These import torch, which takes seconds and reads the environment.
    from tests.conformance.entries import ENTRIES
    from tests.conformance.execute import execute

    # Or each collection in a worker would walk, and so copy, all of PyTorch's samples.
    gc.freeze()
    store = Store(options.results or ROOT / f"build/conformance{'-mesh' * options.mesh}.jsonl")
    groups = [
        [task for task in group if _is_wanted(task, store.results.get(task), options)]
        for group in _groups(ENTRIES, options)
    ]
    if options.show:
        results = [store.results[task] for group in groups for task in group if task in store.results]
    else:
        run = functools.partial(execute, max_samples=options.max_samples, on_mesh=options.mesh)
        results = run_in_workers(run, filter(None, groups), options.jobs, options.timeout)

    counts = collections.Counter()
    for result in results:
        if not options.show:
            store.add(result)
        _print(result, options)
        counts.update({result.outcome: int(result.samples > 0), "unexpected": int(is_surprise(result))})
        counts.update(samples=result.samples, seconds=result.seconds)
    print(
        f"{counts['native']} checks right, {counts['fallback']} right through the fallback, {counts['failure']} failed;"
        f" {counts['unexpected']} unexpected ({counts['samples']} samples, {counts['seconds']:.0f} s of CPU)"
    )
    if options.docs:
        from tests.conformance.report import render, with_mesh_results

        page = ROOT / "docs/ops.md"
        page.write_text((with_mesh_results if options.mesh else render)(store.results.values(), page.read_text()))
    return 1 if counts["unexpected"] else 0


if __name__ == "__main__":
    sys.exit(main())
