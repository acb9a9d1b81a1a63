"""Checks random loops, from fresh seeds unless one is given. It prints each failure, and its progress."""

import argparse
import contextlib
import os
import random
import sys

import torch

from tests.conformance.__main__ import QUICK_COMPILE_FLAGS
from tests.failures.loops import FAILURES, check, random_recipe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.SystemRandom().randrange(10**9))
    parser.add_argument("--loops", type=int, default=2000)
    parser.add_argument("--quick", action="store_true", help="turn off LLVM's optimiser and the fusion emitters")
    arguments = parser.parse_args()
    if arguments.quick:
        os.environ["XLA_FLAGS"] = f"{QUICK_COMPILE_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    failed = 0
    for done, seed in enumerate(range(arguments.seed, arguments.seed + arguments.loops), 1):
        recipe = random_recipe(seed)
        try:
            check(recipe)
        except (AssertionError, *FAILURES) as error:
            failed += 1
            print(f"{recipe}\n{type(error).__name__}: {error}\n", flush=True)
            with contextlib.suppress(*FAILURES):
                torch.tpu.synchronize()
        if done % 50 == 0 or done == arguments.loops:
            print(f"{done - failed} of {done} loops from seed {arguments.seed} agree with the CPU", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
