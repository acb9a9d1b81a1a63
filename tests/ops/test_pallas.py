"""JAX functions and Pallas kernels as ops. Kernels run in their interpreted form; the TPU form is only exported."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from jax.experimental import pallas

from tests.support import assert_matches_cpu, counted, dumped_programs, run_python
from torch_systolic._kernels import jax_export, splash

jax_op = torch.tpu.pallas.jax_op


def scaled_sum(x: jax.Array, y: jax.Array, factor: float = 2.0, rows: int = 8) -> jax.Array:
    def kernel(x_block, y_block, out_block):
        out_block[...] = x_block[...] * factor + y_block[...]

    block = pallas.BlockSpec((rows, 128), lambda i: (i, 0))
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(kernel, out, grid=(len(x) // rows,), in_specs=[block, block], out_specs=block)(x, y)


op = jax_op("tests::scaled_sum", scaled_sum, donate_argnums=(1,))
op.register_autograd(
    lambda ctx, grad: (grad * ctx.factor, grad, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[2]),
)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_kernel_has_gradients_and_shares_a_launch_with_its_neighbours(is_compiled):
    def twice(x, y):
        return op(op(x.sin(), y), y, 3.0).cos()

    def function(x, y):
        if x.is_cpu:
            return ((x.sin() * 2 + y) * 3 + y).cos()
        return (torch.compile(twice, fullgraph=True) if is_compiled else twice)(x, y)

    x, y = torch.randn(16, 128), torch.randn(16, 128)
    assert_matches_cpu(function, x, y, grad=True, atol=1e-4, rtol=1e-4)
    with counted() as counts:
        function(x.to("tpu"), y.to("tpu")).cpu()
    assert counts["executions"] == 1


def test_a_donated_array_is_updated_in_place_and_one_that_is_kept_stays_readable():
    x, y = torch.ones(16, 128).to("tpu"), torch.ones(16, 128).to("tpu")
    assert (op(x, y).sum().item(), y.sum().item()) == (3 * 2048, 2048)
    with dumped_programs() as programs:
        y.copy_(op(x, y, 5.0))
        assert y.sum().item() == 6 * 2048
    assert "tf.aliasing_output" in programs[0]


def test_lists_optional_arrays_several_results_and_64_bits():
    @jax_op("tests::extremes")
    def extremes(parts: list[jax.Array], offset: jax.Array | None, *, axis: int) -> tuple[jax.Array, jax.Array]:
        joined = jnp.sort(jnp.concatenate(parts, axis), axis) + (0 if offset is None else offset)
        return joined.min(axis), joined.max(axis)

    def function(a, b, offset):
        if a.is_cpu:
            return *torch.cat([a, b], 1).aminmax(dim=1), *(a + offset).aminmax(dim=0)
        return *extremes([a, b], None, axis=1), *extremes([a], offset, axis=0)

    assert_matches_cpu(function, torch.randint(2**50, (3, 2)), torch.randint(2**50, (3, 4)), torch.tensor(5))


def test_for_a_tpu_it_is_a_custom_call_and_a_misaligned_block_raises_with_the_reason(monkeypatch):
    exported = jax_export.export(scaled_sum, (((16, 128), torch.float32),) * 2, for_tpu=True)
    assert "tpu_custom_call" in exported.definitions
    monkeypatch.setattr(jax_export, "is_for_tpu", lambda: True)
    x = torch.ones(12, 128).to("tpu")
    with pytest.raises(RuntimeError, match=r"(?s)cannot export tests::scaled_sum.*divisible by 8"):
        op(x, x, 2.0, 3)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="annotate the argument 'x'"):
        jax_op("tests::bare", lambda x: x)
    with pytest.raises(ValueError, match="donate_argnums has 2"):
        jax_op("tests::static", scaled_sum, donate_argnums=[2])
    with pytest.raises(RuntimeError, match=r"on \['cpu'\]"):
        op(torch.ones(8, 128), torch.ones(8, 128))


def test_a_second_process_finds_the_program_and_jax_is_imported_only_on_use(tmp_path):
    script = """
        import os, sys, torch
        del os.environ["JAX_PLATFORMS"]
        x = torch.ones(4).to("tpu")
        assert "jax" not in sys.modules
        jax_op = torch.tpu.pallas.jax_op
        import jax
        assert jax.config.jax_platforms == "cpu"
        @jax_op("tests::cumulative")
        def cumulative(x: jax.Array) -> jax.Array:
            return x.cumsum()
        print(cumulative(x).sum().item(), torch.tpu.stats()["compilations"])
    """
    runs = [run_python(script, TORCH_TPU_CACHE_DIR=str(tmp_path), JAX_PLATFORMS="cpu").stdout for _ in range(2)]
    assert runs == ["10.0 1\n", "10.0 0\n"]


def windowed(q, k, v, window):
    if q.is_cpu:
        mask = torch.ones(256, 256, dtype=torch.bool).tril().triu(-(window or 256))
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return torch.tpu.ops.splash_sdpa(q, k, v, local_window_size=window, enable_gqa=True, block_q=128)


def heads():
    return [torch.randn(2, count, 256, 128) for count in (2, 1, 1)]


@pytest.mark.parametrize(("window", "is_compiled"), [(None, False), (40, False), (40, True)])
def test_splash_attention_and_its_gradients(window, is_compiled):
    def attend(*inputs):
        return (torch.compile(windowed, fullgraph=True) if is_compiled and inputs[0].is_tpu else windowed)(
            *inputs, window
        )

    assert_matches_cpu(attend, *heads(), grad=True, atol=1e-4, rtol=1e-4)


def test_a_compiler_that_refuses_splash_gives_the_tiled_form_and_one_warning(monkeypatch):
    """The CPU plugin refuses the TPU's form."""
    monkeypatch.setattr(jax_export, "is_for_tpu", lambda: True)
    with pytest.warns(UserWarning, match="refused splash attention") as caught:
        assert_matches_cpu(lambda *x: [windowed(*x, 7), windowed(*x, 7)], *heads(), grad=True, atol=1e-4, rtol=1e-4)
    assert len(caught) == 1
    splash.is_accepted.cache_clear()


def test_on_a_tpu_the_flash_backend_is_splash():
    run_python("""
        import torch, torch.nn.functional as F
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch_systolic import _kernels
        _kernels.offer_splash_as_flash()
        x = torch.randn(1, 1, 128, 128)
        expected, x = F.scaled_dot_product_attention(x, x, x), x.to("tpu").requires_grad_()
        usual = F.scaled_dot_product_attention(x, x, x)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            flash, short = F.scaled_dot_product_attention(x, x, x), F.scaled_dot_product_attention(x[:, :, :5], x, x)
        assert ["splash" in y.grad_fn.name() for y in (usual, flash, short)] == [False, True, False]
        torch.testing.assert_close([usual.cpu(), flash.cpu()], [expected] * 2, atol=1e-4, rtol=1e-4)
    """)


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [(100, {}, "lengths are 100 and 100; pad"), (128, {"block_q": 96}, "block_q is 96; give a multiple of 128")],
)
def test_splash_names_what_does_not_fit(length, options, message):
    x = torch.ones(1, 1, length, 128).to("tpu")
    with pytest.raises(ValueError, match=message):
        torch.tpu.ops.splash_sdpa(x, x, x, **options)
