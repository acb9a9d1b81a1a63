"""jaxlib reads every test's programs. These tests check that it does, and give it more to read."""

import pytest
import torch

from benchmarks import chip, workloads
from tests.plugins import reader
from tests.support import run_python


def test_a_tests_programs_are_read_as_tuned_for_the_cpu_and_for_a_tpu():
    torch.rand(3, 11, 17, device="tpu").cpu()
    assert sorted("rng_bit_generator" in text for text in reader.read_new_programs()) == [False, True]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("stablehlo.sine", "stablehlo.sinus"), ("stablehlo.sine", "stablehlo.popcnt"), ("(%", "(%9")],
    ids=["unknown op", "wrong dtype", "undefined value"],
)
def test_a_faulty_program_is_refused(right, wrong):
    class Sine(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    text = torch.tpu.export_stablehlo(Sine(), (torch.ones(3),)).text
    reader.verify(text)
    with pytest.raises(AssertionError, match="jaxlib refuses"):
        reader.verify(text.replace(right, wrong, 1))


@pytest.mark.parametrize("workload", workloads.TRAINING)
def test_the_benchmarks_training_steps_are_valid(workload):
    chip.steady_programs(workload)
    assert max(text.count("\n") for text in reader.read_new_programs()) > 500


@pytest.mark.long
def test_a_slice_of_the_conformance_suite_is_valid():
    """Recording compiles nothing, so this covers many more entries than the conformance tests can."""
    child = run_python("""
        import contextlib, warnings, torch
        from tests.plugins.reader import verify
        from tests.tpu import gate
        from torch_systolic._runtime.compile_check import lowering_for_tpu
        warnings.simplefilter("ignore")
        torch.autograd.set_multithreading_enabled(False)
        texts = set()
        for _, case in gate.cases_of(gate.parse("--slice 400 --max-samples 2".split())):
            for tuning in (contextlib.nullcontext, lowering_for_tpu):
                with tuning():
                    texts.update(gate.programs_of(case))
        for text in texts:
            verify(text)
        print(len(texts))
    """)
    assert int(child.stdout.split()[-1]) > 500
