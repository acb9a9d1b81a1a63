"""One rank's program: it runs named cases in turn, and writes down how each went.

Under torchrun a rank is a process, and data moves through Gloo. With `--threads N` a rank is a thread that has one of
the CPU plugin's devices, and collectives are the StableHLO ones that chips run.
"""

import argparse
import importlib
import json
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[2] / "examples/distributed"))

TIMEOUT = timedelta(minutes=5)


def run_cases(folder, cases):
    """A case is "module.function" or "module.function:argument,argument". It gets the folder, if it wants it."""
    outcomes = {}
    path = folder / f"rank{dist.get_rank()}.json"
    for case in cases:
        name, _, arguments = case.partition(":")
        module, function = name.split(".")
        began = time.process_time()
        try:
            run = getattr(importlib.import_module(f"tests.distributed.{module}"), function)
            outcomes[case] = {"result": run(*filter(None, arguments.split(",")))}
        except Exception:
            outcomes[case] = {"error": traceback.format_exc()}
            raise
        finally:
            outcomes.setdefault(case, {})["seconds"] = time.process_time() - began
            path.write_text(json.dumps(outcomes))


def run_as_threads(folder, cases, count):
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    from torch_systolic._registration import process_group

    def rank(index):
        torch.tpu.set_device(index)
        # The cache would hand one thread's device to another that also said just "tpu".
        torch._dynamo.config.fake_tensor_cache_enabled = False
        dist.init_process_group("threaded", rank=index, world_size=count, store=store, timeout=TIMEOUT)
        try:
            run_cases(folder, cases)
        finally:
            dist.destroy_process_group()

    # Gives each thread its own world. DeviceMesh keeps threads apart only under a backend of this name.
    _install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    dist.Backend.register_backend("threaded", process_group._create, extended_api=True, devices=["tpu", "cpu"])
    for case in cases:
        importlib.import_module(f"tests.distributed.{case.partition('.')[0]}")
    store = dist.HashStore()
    threads = [threading.Thread(target=rank, args=(index,)) for index in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if options.threads:
        run_as_threads(options.folder, options.cases, options.threads)
    else:
        dist.init_process_group(timeout=TIMEOUT)
        run_cases(options.folder, options.cases)
