"""Checks programs in a child process, so that one which aborts or hangs is a finding and the campaign goes on."""

import collections
import faulthandler
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from tests.fuzz import campaign
from tests.fuzz.check import Fault
from tests.fuzz.generate import generate
from tests.fuzz.script import script
from tests.fuzz.settings import fuzzing

SECONDS_UNTIL_HUNG = 3600


@functools.cache
def _child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _guarded(function, *arguments):
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS_UNTIL_HUNG, exit=True)
    try:
        with fuzzing():
            return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _in_child(function, *arguments):
    """Its result, or None if the child died."""
    try:
        return _child().submit(_guarded, function, *arguments).result()
    except BrokenProcessPool:
        _child.cache_clear()
        return None


def _use_device():
    (torch.ones(2).to("tpu") * 0.5).cpu()


def _checked(seeds, shrinks, on_mesh):
    # A device that never worked is no program's fault, and ends the campaign.
    _use_device()
    counts = collections.Counter()
    found = list(campaign.findings(seeds, counts, shrinks, on_mesh))
    try:
        _use_device()
    except RuntimeError:
        # A plugin that keeps XLA in a process of its own has lost that process.
        os._exit(1)
    return found, counts


def _script_of(seed, on_mesh):
    return script(generate(seed, on_mesh))


def findings(seeds, counts, shrinks=True, on_mesh=False, check=_checked):
    """Like those of `campaign`. Seeds that end the child are halved until the one at fault is found."""
    if outcome := _in_child(check, seeds, shrinks, on_mesh):
        counts.update(outcome[1])
        return outcome[0]
    fault = Fault("abort", "the process ended or hung")
    if len(seeds) == 1:
        counts["programs"] += 1
        return [campaign.Finding(list(seeds), fault, _in_child(_script_of, seeds[0], on_mesh) or "")]
    halves = seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]
    found = [finding for half in halves for finding in findings(half, counts, shrinks, on_mesh, check)]
    if not any(finding.fault == fault for finding in found):
        found.append(campaign.Finding(list(seeds), fault, "# Only when these run in one process.\n"))
    return found
