"""Has jaxlib parse and verify the programs of every test, as tuned for the CPU plugin and as tuned for a TPU.

jaxlib's StableHLO is another build than the plugin's, and also gets the programs of dry runs, which nothing compiles.
It knows the language, and not what a TPU accepts. The programs of a test's child processes are not read.
"""

import functools
import os
from unittest import mock

import pytest

from torch_systolic._runtime import events
from torch_systolic._runtime.compile_check import lowering_for_tpu
from torch_systolic._runtime.explain import history

_unread = []


@functools.cache
def _mlir():
    # JAX sets variables as it loads, which the tests' child processes would inherit.
    with mock.patch.dict(os.environ):
        from jax.interpreters import mlir
    return mlir


def verify(stablehlo):
    mlir = _mlir()
    try:
        # Parsing runs the verifier. A context keeps every constant that it has seen, so none is reused.
        mlir.ir.Module.parse(stablehlo, mlir.make_ir_context())
    except mlir.ir.MLIRError as error:
        raise AssertionError(f"jaxlib refuses a program: {str(error)[:2000]}") from None


def read_new_programs():
    """Gives the texts that it verified."""
    programs, _unread[:] = list(_unread), []
    if not programs:
        return set()
    texts = {program.stablehlo() for program in programs}
    with lowering_for_tpu():
        texts |= {program.stablehlo() for program in programs}
    for text in texts:
        verify(text)
    return texts


def pytest_configure():
    # An observer or TORCH_TPU_DUMP would turn on source lines, and the tests would no longer run as users' programs do.
    def note(event):
        _unread.append(event.program)
        history.note(event)

    events.install(note)


@pytest.fixture(autouse=True)
def _programs_are_valid():
    yield
    read_new_programs()
