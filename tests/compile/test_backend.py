"""Compiled functions give what the CPU gives."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_matches_cpu, counted, run_python


def compiled_on_tpu(function, **settings):
    """Runs `function` as it is for CPU tensors, and compiled for the device's."""
    compiled = torch.compile(function, backend="tpu", **{"fullgraph": True, **settings})
    return lambda *inputs: (compiled if any(x.device.type == "tpu" for x in inputs) else function)(*inputs)


def assert_compiled_matches_cpu(function, *inputs, **options):
    """Twice: the second call repeats the trace that the first made."""
    function = compiled_on_tpu(function)
    assert_matches_cpu(function, *inputs, **options)
    assert_matches_cpu(function, *(x.flip(0) if x.dim() else x for x in inputs), **options)


def train(model, step_of, x, steps=4):
    step = step_of(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    losses = [step(x).item() for _ in range(steps - 1)]
    with counted() as counts:
        losses.append(step(x).item())
    return torch.tensor(losses), counts


def plain_step(model, optimizer, wrap_model=lambda model: model, wrap_step=lambda step: step):
    forward, update = wrap_model(model), wrap_step(optimizer.step)

    def step(x):
        optimizer.zero_grad()
        loss = forward(x).square().mean()
        loss.backward()
        update()
        return loss

    return step


@pytest.mark.parametrize("compiles_optimizer", [False, True])
def test_a_training_step_is_one_program(compiles_optimizer):
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 2))
    twin, x = copy.deepcopy(model).to("tpu"), torch.randn(6, 4)
    wraps = {"wrap_model": torch.compile} | ({"wrap_step": torch.compile} if compiles_optimizer else {})
    actual, counts = train(twin, functools.partial(plain_step, **wraps), x.to("tpu"))
    torch.testing.assert_close(actual, train(model, plain_step, x)[0])
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), check_device=False)
    assert (counts["programs"], counts["executions"], counts["fallbacks"]) == (0, 1, {})


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.RAdam, torch.optim.Adamax])
def test_a_compiled_optimizer_keeps_its_step_counts_on_the_host(kind):
    model = nn.Linear(4, 3)
    twin, x = copy.deepcopy(model).to("tpu"), torch.randn(6, 4)
    optimizers = kind(model.parameters(), lr=0.01), kind(twin.parameters(), lr=0.01)
    on_cpu, on_tpu = plain_step(model, optimizers[0]), plain_step(twin, optimizers[1], wrap_step=torch.compile)
    for _ in range(7):
        torch.testing.assert_close(on_tpu(x.to("tpu")).cpu(), on_cpu(x))
    expected, actual = (optimizer.state_dict()["state"] for optimizer in optimizers)
    torch.testing.assert_close(actual, expected, check_device=False)
    assert all(state["step"].is_cpu for state in actual.values())


def test_host_scalars_are_computed_where_they_are_read():
    def function(x, count):
        returned = torch._foreach_neg([count])
        factors = torch._foreach_sqrt(torch._foreach_abs(returned))
        return torch._foreach_mul([x], factors)[0], returned[0]

    function, x = torch.compile(function, backend="tpu", fullgraph=True), torch.ones(3).to("tpu")
    function(x, torch.tensor(4.0))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        product, returned = function(x, torch.tensor(9.0))
    assert {event.name for event in profile.events() if "foreach" in event.name} == {"aten::_foreach_neg"}
    torch.testing.assert_close((product.cpu(), returned), (torch.full((3,), 3.0), torch.tensor(-9.0)))


def test_a_graph_is_lowered_once():
    function = torch.compile(lambda x: x.sin().cumsum(0), backend="tpu")
    x = torch.randn(5, device="tpu")
    function(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = function(x)
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]
    torch.testing.assert_close(y.cpu(), x.cpu().sin().cumsum(0))


def test_a_loop_that_never_reads_is_cut_into_equal_programs():
    def deep(x, w):
        for _ in range(150):
            x = (x * w).tanh()
        return x

    function, w = torch.compile(deep, backend="tpu"), torch.full((4,), 1.5, device="tpu")
    x = torch.ones(4).to("tpu")
    with counted() as counts:
        for _ in range(20):
            x = function(x, w)
    assert counts["programs"] <= 2
    assert counts["executions"] >= 5


def test_graph_breaks():
    def function(x):
        y = x.exp()
        return y * 2 if y.sum() > 5 else y - 1

    function = compiled_on_tpu(function, fullgraph=False)
    assert_matches_cpu(function, torch.ones(3), grad=True)
    assert_matches_cpu(function, -torch.ones(3), grad=True)


def test_inputs_are_mutated():
    def function(x, y):
        x.t()[1].add_(y)
        return y.mul_(2) + x.sum()

    assert_compiled_matches_cpu(function, torch.randn(3, 4), torch.randn(3))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[2:], lambda x: x.t(), lambda x: x[1:, 1::2]])
def test_outputs_alias_what_they_do_on_the_cpu(view, dynamic):
    def function(x):
        y = x + 1
        return x.t()[1], y, y[1:]

    def write_through_outputs(base, function=compiled_on_tpu(function, dynamic=dynamic)):  # noqa: B008
        of_input, y, of_y = function(view(base))
        of_input.mul_(3)
        of_y.neg_()
        return y, of_input.stride(), of_input.storage_offset()

    assert_matches_cpu(write_through_outputs, torch.randn(5, 6))


def test_as_strided_sees_the_whole_storage():
    function = compiled_on_tpu(lambda x: x.as_strided((3,), (2,)) * 2)
    assert_matches_cpu(lambda base: function(base[2:]), torch.randn(9))


def test_slices_at_changing_offsets_share_a_program():
    function, x = torch.compile(lambda step: step.exp().sum(), backend="tpu"), torch.randn(3, 9, 4)
    on_tpu = x.to("tpu")
    function(on_tpu[:, 1]).item()
    with counted() as counts:
        actual = [function(on_tpu[:, t]).item() for t in range(2, 8)]
    torch.testing.assert_close(torch.tensor(actual), x.exp().sum((0, 2))[2:8])
    assert counts["programs"] == 0


def test_empty_and_scalar_tensors():
    assert_compiled_matches_cpu(
        lambda e, s: (e * s, e.t(), e.sum() + s, torch.cat([e, s.expand(2, 3)])), torch.ones(0, 3), torch.tensor(2.0)
    )


def test_attention():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, is_causal=True)

    assert_compiled_matches_cpu(function, torch.randn(2, 5, 3, 4), *torch.randn(2, 2, 3, 5, 4), grad=True)


def test_autocast():
    def function(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return F.linear(x, w)

    assert_compiled_matches_cpu(function, torch.randn(3, 4), torch.randn(5, 4), grad=True)


def test_draws_are_those_of_eager_mode():
    def function(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    def draws(function):
        torch.manual_seed(7)
        return torch.stack([function(x), torch.rand_like(x), function(x)]).cpu(), torch.tpu.get_rng_state()

    x = torch.ones(64, device="tpu")
    actual = draws(torch.compile(function, backend="tpu"))
    torch.testing.assert_close(actual, draws(function))
    assert not actual[0][0].equal(actual[0][2])


def test_a_bad_index_raises_on_any_call():
    function, x = torch.compile(lambda x, i: x[i] * 2, backend="tpu"), torch.arange(4.0, device="tpu")
    assert function(x, torch.tensor([3]).to("tpu")).item() == 6
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        function(x, torch.tensor([4]).to("tpu")).item()
    with torch.tpu.index_checks(False):
        assert function(x, torch.tensor([4]).to("tpu")).item() == 6


@pytest.mark.parametrize("number", [lambda n: n + 0.5, lambda n: n, lambda n: torch.tensor(n / 4)])
def test_changing_numbers_compile_nothing(number):
    def function(x, n):
        return (x.sin() * n).cos() + n

    compiled, x = torch.compile(function, backend="tpu", fullgraph=True), torch.randn(4)
    on_tpu = x.to("tpu")
    for n in (2, 3):
        compiled(on_tpu, number(n)).cpu()
    with counted() as counts:
        for n in (4, 5, 6):
            torch.testing.assert_close(compiled(on_tpu, number(n)).cpu(), function(x, number(n)))
    assert counts["programs"] == 0


def test_a_changing_position_compiles_nothing():
    def write(cache, x, position):
        cache.narrow(1, position, 1).copy_(x.exp()[:, None])
        return cache.sum(1)

    compiled, cache, x = torch.compile(write, backend="tpu"), torch.zeros(2, 9), torch.randn(2)
    on_tpu = cache.to("tpu"), x.to("tpu")
    for position in range(2, 8):
        with counted() as counts:
            torch.testing.assert_close(compiled(*on_tpu, position).cpu(), write(cache, x, position))
        assert position < 4 or counts["programs"] == 0


@pytest.mark.parametrize("marks", [False, True])
def test_dynamic_sizes(marks):
    def function(x):
        return x.reshape(x.size(0) * 2, -1).softmax(0)[1:] / x.size(0)

    compiled = compiled_on_tpu(function, dynamic=None if marks else True)

    def call(x):
        if marks:
            torch._dynamo.mark_dynamic(x, 0)
        return compiled(x)

    assert_matches_cpu(call, torch.randn(3, 4), grad=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_cpu(call, torch.randn(5, 4), grad=True)


def test_sizes_that_depend_on_data():
    def function(x):
        y = x.sin()
        return y[y > 0].exp().sum() + y * (x > 0).sum().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        function = compiled_on_tpu(function)
        assert_matches_cpu(function, torch.tensor([1.0, -1, 2]))
        assert_matches_cpu(function, torch.tensor([1.0, -1, -2]))


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_an_op_that_falls_back():
    def function(x):
        return torch.linalg.eig(x.exp())[0].abs().sum() + x

    assert_compiled_matches_cpu(function, torch.randn(3, 3), fallback=True)


def test_a_custom_op_runs_at_every_call():
    calls = []

    @torch.library.custom_op("systolic_test::counted", mutates_args=())
    def times_calls(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x * len(calls)

    times_calls.register_fake(torch.empty_like)
    function = torch.compile(lambda x: times_calls(x + 1) + 1, backend="tpu", fullgraph=True)
    assert [function(torch.ones(1, device="tpu")).item() for _ in range(3)] == [3, 5, 7]


def test_a_graph_with_both_devices():
    def function(x, on_cpu):
        y = x * on_cpu.sin().to(x.device) + torch.tensor([1.0, 2, 3], device=x.device)
        return (y.cpu().cos() + on_cpu).to(x.device) * x

    def results(function, device):
        inputs = [x.detach().to(device).requires_grad_(), on_cpu.detach().requires_grad_()]
        y = function(*inputs)
        return y, torch.autograd.grad(y.sum(), inputs)

    compiled = torch.compile(function, fullgraph=True)
    for x, on_cpu in torch.randn(2, 2, 3):  # noqa: B007
        torch.testing.assert_close(results(compiled, "tpu"), results(function, "cpu"), check_device=False)


def test_debugging_modes_run_op_by_op():
    function, x = torch.compile(lambda x, i: x[i] * 2, backend="tpu"), torch.ones(2, device="tpu")
    with torch.tpu.eager_mode(torch.tpu.EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING), pytest.raises(IndexError):
        function(x, torch.tensor([2]).to("tpu"))


def test_plain_compile_leaves_cpu_graphs_to_inductor(monkeypatch):
    seen = []

    def inductor(graph, inputs, config_patches, **_):
        seen.append(config_patches)
        return graph

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", inductor)
    function = torch.compile(lambda x: x + 1, mode="max-autotune")
    assert function(torch.ones(1, device="tpu")).item() == 2
    assert not seen
    assert function(torch.ones(1)).item() == 2
    assert seen[0]["max_autotune"]


def test_importing_torch_does_not_import_dynamo():
    run_python("""
        import sys, torch
        assert hasattr(torch, "tpu") and "torch._dynamo" not in sys.modules
        assert torch.compile(torch.neg)(torch.ones(1, device="tpu")).item() == -1
        assert "torch_systolic._compile.backend" in sys.modules
    """)


def test_generate_with_a_static_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2, vocab_size=32
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(prompt, **settings)
    graphs = torch._dynamo.utils.counters["aot_autograd"]["ok"]
    assert model.to("tpu").generate(prompt.to("tpu"), **settings).tolist() == expected.tolist()
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"] == graphs + 1


def test_making_the_optimizers_state_is_not_taken_for_a_loop():
    def long_loss(weights):
        x = torch.cat(weights)
        for _ in range(130):
            x = x.sin() * 0.5
        return x.sum()

    weights = [torch.ones(2).to("tpu").requires_grad_() for _ in range(12)]
    optimizer = torch.optim.AdamW(weights)
    with counted() as counts:
        torch.compile(long_loss, backend="tpu")(weights).backward()
        optimizer.step()
    assert counts["executions"] == 0
