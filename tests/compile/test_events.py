"""What observers are told, and which line each op is given."""

import inspect
import re
import threading

import pytest
import torch

from tests.support import dumped_programs
from torch_systolic import _C
from torch_systolic._runtime import events
from torch_systolic.plan._dry import dry_run


@pytest.fixture
def seen():
    torch.tpu.synchronize()
    _C.forget_executables()
    seen = []
    with events.observe(seen.append):
        yield seen


def here():
    return inspect.currentframe().f_back.f_lineno


def kinds(seen):
    return [type(event).__name__ for event in seen]


def lines_of(text, op):
    return {int(line) for line in re.findall(rf'"stablehlo.{op}".*\("[^"]*test_events.py":(\d+):0\)\)', text)}


def test_programs_launches_and_reads_come_with_their_lines(seen):
    x = torch.ones(3).to("tpu")
    for _ in range(2):
        _, line = x.sin().sum().item(), here()
    assert kinds(seen) == ["NewProgram", "Launch", "HostRead", "Launch", "HostRead"]
    assert {event.line for event in seen} == {(__file__, line)}
    assert seen[0].program.key == seen[1].program.key == seen[3].program.key
    assert seen[2].bytes == 4


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_fallback_comes_with_its_line(seen):
    _, line = torch.linalg.eig(torch.eye(2).to("tpu")), here()
    assert seen[0] == events.Fallback((__file__, line), "aten::linalg_eig")


def test_a_backward_op_has_the_line_of_its_forward_op(seen):
    x = torch.ones(3).to("tpu").requires_grad_()
    y, first = x.sin(), here()
    z, second = torch.nn.Tanh()(y), here()
    z.sum().backward()
    torch.tpu.synchronize()
    text = seen[0].program.stablehlo()
    assert lines_of(text, "sine") == lines_of(text, "cosine") == {first}
    assert lines_of(text, "tanh") == {second}
    assert '"SinBackward0/cos"' in text


def test_ops_have_no_origin_unless_somebody_asks():
    _C.forget_executables()
    with dumped_programs() as programs:
        torch.ones(3).to("tpu").cos().cpu()
    assert "cosine" in programs[0]
    assert "loc(" not in programs[0]


def test_each_thread_gives_its_own_line(seen):
    x = torch.ones(3).to("tpu")
    thread, line = threading.Thread(target=lambda: x.cpu()), here()
    thread.start()
    thread.join()
    assert seen == [events.HostRead((__file__, line), 12)]


def test_a_dry_run_reports_the_programs_that_it_leaves_out(seen):
    with dry_run():
        for _ in range(2):
            torch.ones(1 << 20, device="tpu").sum().item()
    assert kinds(seen) == ["NewProgram", "Launch", "HostRead", "Launch", "HostRead"]
    assert seen[0].source == "dry run"


def test_what_an_observer_raises_the_op_raises():
    def observer(event):
        raise LookupError("mine")

    x = torch.ones(3).to("tpu")
    with events.observe(observer), pytest.raises(LookupError, match="mine"):
        x.cpu()
    assert x.tolist() == [1, 1, 1]
