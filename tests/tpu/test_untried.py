"""The forms that have not met the TPU compiler: the docs list them, and `systolic selftest` tries each."""

import re
from pathlib import Path

from tests.support import run_python
from torch_systolic.cli._checks import CHECKS

UNTRIED = [name for name, check in CHECKS.items() if check.is_untried]


def test_the_docs_list_the_checks_of_untried_forms():
    page = (Path(__file__).parents[2] / "docs/tpu.md").read_text()
    section = page.partition("## What has not met the TPU compiler")[2].partition("\n## ")[0]
    assert section
    assert sorted(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == sorted(UNTRIED)


def test_each_agrees_with_the_cpu_and_passes_the_gate(either_compiler):
    code = f"from torch_systolic import cli; cli.main(['selftest', *{UNTRIED}])"
    child = run_python(code, TORCH_TPU_PLATFORM="cpu", TORCH_TPU_COMPILE_FOR="v6e")
    assert f"{len(UNTRIED)} of {len(UNTRIED)} checks passed" in child.stdout, child.stdout
