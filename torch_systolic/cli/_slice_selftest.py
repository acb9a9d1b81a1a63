"""Runs the collective checks in one rank of `systolic selftest`, and has rank 0 report for all."""

import contextlib
import faulthandler
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from torch_systolic import _C, tpu
from torch_systolic._host import formatting
from torch_systolic._host.launch import BACKEND_NAMES
from torch_systolic.cli import _collective_checks
from torch_systolic.cli._errors import CommandError
from torch_systolic.distributed._peers import listed

# In timeouts. A call's own error says more than the watchdog can, so it is given time to come first.
_START, _HANG = 4, 2


def run(names: Sequence[str], seconds: float, describe: Callable[[], object]) -> int:
    """Returns how many checks failed on any rank. Rank 0 calls `describe` once the ranks have met."""
    timeout = timedelta(seconds=seconds)
    with _watchdog("the start", _START * seconds):
        try:
            dist.init_process_group(BACKEND_NAMES[0], timeout=_START * timeout)
            tpu.init()
        except (RuntimeError, ValueError) as error:
            raise CommandError(f"rank {os.environ['RANK']} could not start: {error}") from None
    is_first = dist.get_rank() == 0
    if is_first:
        describe()
        print(f"Checks on {dist.get_world_size()} ranks", flush=True)
    ranks, failures = None, 0
    for name in names:
        began, problem = time.perf_counter(), ""
        with _watchdog(f"the check {name}", _HANG * seconds):
            try:
                ranks = ranks or _collective_checks.Ranks(dist.new_group(timeout=timeout), timeout)
                _collective_checks.run(name, ranks)
            except Exception as error:  # noqa: BLE001  (one failure must not hide the others)
                problem = formatting.one_line(error)
        with _watchdog(f"the wait for the other ranks to end the check {name}", _START * seconds):
            problems = _everyones(name, problem)
        if problems:
            # A group that has timed out is of no more use.
            ranks, failures = None, failures + 1
        if is_first:
            print(f"  {name:16}{time.perf_counter() - began:5.1f} s  {_verdict(problems)}", flush=True)
    if is_first:
        where = (
            "TPUs" if _C.platform() == "tpu" else f"the platform {_C.platform()}, which is no TPU, through the hosts"
        )
        print(f"{len(names) - failures} of {len(names)} checks passed on {where}", flush=True)
    # torchrun ends all ranks once one has failed, and rank 0 must have printed by then.
    _everyones("the report", "")
    dist.destroy_process_group()
    return failures


def _everyones(name: str, problem: str) -> dict[int, str]:
    """The problems by rank. They go through the store, which a failed collective leaves working."""
    store = dist.distributed_c10d._get_default_store()
    keys = [f"selftest/{name}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], problem)
    return {rank: text.decode() for rank, text in enumerate(store.multi_get(keys)) if text}


def _verdict(problems: dict[int, str]) -> str:
    if not problems:
        return "ok"
    return f"FAILED on {listed(list(problems))}. Rank {min(problems)}: {problems[min(problems)]}"


@contextlib.contextmanager
def _watchdog(what: str, seconds: float) -> Iterator[None]:
    """Ends the process if the block hangs, since a call into the plugin cannot be abandoned."""

    def give_up() -> None:
        print(f"FAILED  rank {os.environ['RANK']} hangs in {what}, after {seconds:g} s", flush=True)
        faulthandler.dump_traceback(2)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    # This one needs no GIL.
    faulthandler.dump_traceback_later(seconds + 5, exit=True, file=2)
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()
