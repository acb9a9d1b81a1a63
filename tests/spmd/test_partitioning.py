"""What XLA's partitioner is given. The plugin's devices are fixed when it loads, so these run in other processes."""

import json
from pathlib import Path

import pytest

from tests.conformance.__main__ import QUICK_COMPILE_FLAGS
from tests.support import run_python

SLOW = "every_spec or branch"


@pytest.mark.parametrize(
    "selection", [f"not ({SLOW})", pytest.param(SLOW, marks=pytest.mark.long)], ids=["quick", "slow"]
)
def test_partitioned_programs(selection):
    path = str(Path(__file__).with_name("partitioned_programs.py"))
    code = f"import pytest, sys; sys.exit(pytest.main({['-q', '-k', selection, '-p', 'no:cacheprovider', path]}))"
    settings = {"TORCH_TPU_PLATFORM": "cpu", "TORCH_TPU_CPU_DEVICES": "8", "XLA_FLAGS": QUICK_COMPILE_FLAGS}
    child = run_python(code, check=False, **settings)
    assert child.returncode == 0, child.stdout + child.stderr


@pytest.mark.parametrize("programs", [30, pytest.param(400, marks=pytest.mark.long)])
def test_random_programs_on_meshes_match_the_cpu(programs, tmp_path):
    arguments = ["--mesh", "--quick", "--seed", "0", "--programs", str(programs), "--folder", str(tmp_path)]
    child = run_python(f"import sys; from tests.fuzz.__main__ import main; sys.exit(main({arguments}))", check=False)
    assert child.returncode == 0, child.stdout + child.stderr
    counts = json.loads((tmp_path / "progress.json").read_text())["counts"]
    assert counts["programs"] == programs
    assert counts["with a split result"] > programs / 2
