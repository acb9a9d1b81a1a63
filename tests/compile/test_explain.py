"""explain(), the warning for a loop that keeps compiling, profiles and compiler options."""

import collections
import inspect
import re
import warnings

import pytest
import torch

from tests.support import counted, dumped_programs, run_python
from torch_systolic import _C
from torch_systolic._runtime.explain import history

named_scope = torch.tpu.profiler.named_scope
custom_compiler_options = torch.tpu.compiler.custom_compiler_options


@pytest.fixture(autouse=True)
def _no_earlier_programs(monkeypatch):
    torch.tpu.synchronize()
    _C.forget_executables()
    monkeypatch.setattr(history, "_latest", collections.deque())
    with torch.tpu.size_buckets(False):
        yield


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def ones(*shape):
    return torch.ones(shape).to("tpu")


def last_difference(*runs):
    with torch.tpu.explain() as report:
        for run in runs:
            run()
    assert report.compilations[0].difference == "no recent program is like it"
    return report.compilations[-1].difference


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_report():
    with torch.tpu.explain() as report:
        for size in (127, 128, 128):
            y, made = ones(8, size).exp(), here()
            _, read = y.cpu(), here()
        _, fell = torch.linalg.eig(ones(2, 2)), here()
    first, second = report.compilations
    assert (str(second.line), second.number, report.launches) == (read, first.number + 1, 3)
    assert second.seconds > 0
    assert second.difference.endswith(f"input 0 went from f32[8,127] to f32[8,128] (first used at {made})")
    for expected in (second.difference, f"3 x host read at {read}", f"1 x aten::linalg_eig on the CPU at {fell}"):
        assert expected in str(report)


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        (lambda x: x.sin().sum(), lambda x: x.cos().sum(), f"the first op to differ is cosine at {__file__}"),
        (lambda x: x.tanh(), lambda x: x.tanh().neg(), "it has 2 ops instead of 1"),
        (lambda x: x.repeat(2, 1).sin(), lambda x: x.repeat(3, 1).sin(), "went from f32[2,"),
        (lambda x: x.sin().sum(0), lambda x: x.sin().sum(1), "{dimensions = array<i64: 0>} to {dimensions = array"),
        (lambda x: x.sin() - x, lambda x: x.sin() - x.clone().detach().cpu().to("tpu"), "2 inputs instead of 1"),
    ],
)
def test_differences(before, now, expected):
    x = ones(4, 4)
    assert expected in last_difference(lambda: before(x).cpu(), lambda: now(x).cpu())


def test_a_tensor_that_stays_alive_is_a_difference():
    def keeping(x):
        y = x.sin()
        y.cos().cpu()

    x = ones(4)
    assert "it gives 2 where that gave 1" in last_difference(lambda: x.sin().cos().cpu(), lambda: keeping(x))


def test_the_nearest_program_is_not_the_latest():
    runs = (lambda: ones(3).tanh().cpu(), lambda: ones(3, 3).sort()[0].cpu(), lambda: ones(5).tanh().cpu())
    assert "input 0 went from f32[3] to f32[5]" in last_difference(*runs)


def test_a_padded_program_is_shown_as_such():
    with torch.tpu.size_buckets(True), torch.tpu.explain() as report:
        for size in range(3, 8):
            ones(size).sinh().atan().sum().item()
    assert [one.is_padded for one in report.compilations] == [False, False, True]
    assert "padded to a bucket" in str(report)


def test_the_variable_explains_as_it_goes():
    code = "import torch\nfor _ in range(3):\n    torch.ones(2, device='tpu').sum().item()"
    said = run_python(code, TORCH_TPU_EXPLAIN="1").stderr
    assert "s, forced by <string>:3" in said
    assert said.count("torch-systolic: host read at <string>:3") == 1
    assert "3 x host read at <string>:3" in said


def test_a_loop_that_keeps_compiling_warns_once(monkeypatch):
    monkeypatch.setattr(history, "_has_warned", False)
    # What is loaded from disk is no cause for a warning, and this option keeps a cache from serving.
    with warnings.catch_warnings(record=True, action="always") as caught, custom_compiler_options({"xla_dump_to": ""}):
        for size in range(2, 14):
            _, line = ones(size).neg().cpu(), here()
    (warning,) = caught
    assert (warning.category, f"{warning.filename}:{warning.lineno}") == (torch.tpu.RecompilationWarning, line)
    assert "input 0 went from f32[10] to f32[11]" in str(warning.message)


def test_the_profiler_shows_each_stage():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, named_scope("mine"):
        ones(3).sin().cpu()
    names = {event.name for event in profile.events()}
    assert names >= {"mine", "aten::sin", "tpu::to_device", "tpu::compile", "tpu::launch", "tpu::to_host"}


def test_the_profiler_gives_each_program_its_time_on_the_device(tmp_path):
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.PrivateUse1]
    x = ones(256, 256)
    with torch.profiler.profile(activities=activities) as profile:
        for _ in range(3):
            (x @ x).sum().item()
        x.cos().cpu()
    rows = {row.key: row for row in profile.key_averages()}
    programs = [row for key, row in rows.items() if key.startswith("tpu::program")]
    assert sorted(row.count for row in programs) == [1, 3] and all(row.device_time_total > 0 for row in programs)
    assert rows["tpu::launch"].device_time_total == pytest.approx(sum(row.device_time_total for row in programs))
    assert "Self TPU" in profile.key_averages().table()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert (tmp_path / "trace.json").read_text().count("tpu::program") == 4


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(backend="tpu", fullgraph=True)], ids=["eager", "compiled"])
def test_scopes_reach_forward_and_backward_ops(wrap):
    def function(x):
        with named_scope("outer"), named_scope("inner"):
            y = x.exp()
        return y.tanh()

    x = ones(3).requires_grad_()
    with dumped_programs() as programs:
        wrap(function)(x).sum().backward()
        x.grad.cpu()
    scoped = {line.split('"')[1] for line in programs[0].splitlines() if 'loc("outer/inner/' in line}
    assert scoped == {"stablehlo.exponential", "stablehlo.multiply"}


def test_a_compiled_graph_has_its_lines_and_is_not_compiled_again_for_them():
    def function(x):
        return x.sin()

    compiled, x = torch.compile(function, backend="tpu"), ones(3).requires_grad_()
    torch.autograd.grad(compiled(x), x, x)[0].cpu()
    with torch.tpu.explain() as report:
        torch.autograd.grad(compiled(x), x, x)[0].cpu()
        _C.forget_executables()
        with dumped_programs() as programs:
            torch.autograd.grad(compiled(x), x, x)[0].cpu()
    assert len(report.compilations) == 1
    (cosine,) = (line for line in programs[0].splitlines() if "stablehlo.cosine" in line)
    assert f'"{__file__}":{function.__code__.co_firstlineno + 1}:0' in cosine


@pytest.mark.parametrize("name", ['") loc("x', "a\nb\\", "\0%s {} @main(", "层 \udc80", "", "x" * 10_000])
def test_any_name_stays_text(name):
    with dumped_programs() as programs, torch.tpu.explain(), named_scope(name):
        assert ones(2).neg().tolist() == [-1, -1]
    assert re.findall(r'^ *(?:%\d+ = )?"\w+\.(\w+)"\(', programs[0], re.MULTILINE) == ["negate", "return"]


def test_options_reach_the_compiler_and_end_with_their_block(tmp_path):
    x = ones(3)
    x.sin().cpu()
    with counted() as counts:
        with custom_compiler_options({"xla_dump_to": str(tmp_path)}):
            inner = {"xla_dump_hlo_as_proto": "true", "xla_optimization_level": "O1"}
            with custom_compiler_options(inner):
                torch.tpu.reset_stats()
                y = x.sin()
        torch.testing.assert_close((y.cpu(), x.sin().cpu()), (torch.ones(3).sin(),) * 2)
    assert counts["programs"] == 1
    assert any(b"sine" in path.read_bytes() for path in tmp_path.glob("*.pb"))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"xla_nonesuch": True}, ValueError, "xla_nonesuch"),
        ({"xla_cpu_enable_fast_math": "perhaps"}, ValueError, "xla_cpu_enable_fast_math"),
        ({"xla_backend_optimization_level": 1.5}, ValueError, "xla_backend_optimization_level"),
        ({"xla_backend_optimization_level": 1 << 70}, ValueError, "xla_backend_optimization_level"),
        ({"xla_optimization_level": 2}, ValueError, "O0, O1, O2, O3"),
        ({"xla_dump_to": None}, TypeError, "xla_dump_to"),
        ("--xla_dump_to=a", TypeError, "expected a dict"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, words):
    pending = ones(2).neg()
    with pytest.raises(error, match=words):
        custom_compiler_options(options).__enter__()
    assert pending.tolist() == [-1, -1]


def test_a_graph_cannot_have_options_of_its_own():
    with pytest.raises(RuntimeError, match="custom_compiler_options"):
        torch.compile(lambda x: x + 1, backend="tpu", options={"xla_dump_to": "a"})(ones(1))
