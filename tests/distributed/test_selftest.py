"""`systolic selftest` under torchrun."""

import re
import textwrap

import pytest

from tests.distributed import launch
from torch_systolic import cli
from torch_systolic.cli._collective_checks import CHECKS


def sabotaged(tmp_path, sabotage, *words):
    """Runs it on two ranks, of which the second first runs `sabotage`."""
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, time, torch.distributed as dist\nfrom torch_systolic import cli\n"
        f"if os.environ['RANK'] == '1':\n{textwrap.indent(textwrap.dedent(sabotage), '    ')}\n"
        "sys.exit(cli.main(sys.argv[1:]))"
    )
    return launch.Python(*launch.torchrun(2), script, "selftest", *words).finish()


def test_every_check_passes_but_the_one_whose_values_are_wrong(tmp_path):
    sabotage = """
        usual = dist.broadcast
        dist.broadcast = lambda x, *rest: (usual(x, *rest), x.neg_())
    """
    status, output = sabotaged(tmp_path, sabotage)
    assert re.findall(r"^  (\w+) .* s  ok$", output, re.MULTILINE) == [name for name in CHECKS if name != "broadcast"]
    assert re.search(r"broadcast .* FAILED on rank 1. Rank 1: AssertionError: result 0, .* is wrong", output)
    assert f"{len(CHECKS) - 1} of {len(CHECKS)} checks passed on the platform cpu, which is no TPU" in output
    assert status == 1


@pytest.mark.distributed
@pytest.mark.parametrize("count", [3, 4])
def test_the_documented_command_passes(count):
    output = launch.Python(*launch.torchrun(count), "-m", "torch_systolic", "selftest").output()
    assert output.count(f"{len(CHECKS)} of {len(CHECKS)} checks passed") == output.count("Versions") == 1


@pytest.mark.distributed
def test_the_checks_pass_as_stablehlo(tmp_path):
    launch.as_threads(tmp_path, ["collectives.selftest"], 4)


@pytest.mark.distributed
def test_a_call_that_a_rank_skips_times_out_and_the_next_check_passes(tmp_path):
    status, output = sabotaged(tmp_path, "dist.reduce = lambda *_, **__: 0", "reduce", "send", "--timeout", "4")
    assert re.search(r"reduce .* FAILED on ranks 0, 1. Rank 0: DistBackendError: .* within 4 s", output)
    assert re.search(r"send .* ok", output) and status == 1


@pytest.mark.distributed
def test_a_rank_that_hangs_says_where_and_ends(tmp_path):
    status, output = sabotaged(tmp_path, "dist.reduce = lambda *_, **__: time.sleep(999)", "reduce", "--timeout", "4")
    assert "FAILED  rank 1 hangs in the check reduce, after 8 s" in output and status == 1


@pytest.mark.parametrize(
    ("words", "message"), [(["matmul"], "no check 'matmul'; they are all_reduce"), (["--timeout", "0"], "is 0; give")]
)
def test_bad_arguments_are_refused_before_the_ranks_meet(monkeypatch, capsys, words, message):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert cli.main(["selftest", *words]) == 2
    assert message in capsys.readouterr().err
