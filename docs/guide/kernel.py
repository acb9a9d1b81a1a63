import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # A kernel of your own

    Pallas is JAX's language for TPU kernels. `jax_op` makes a PyTorch op of one. Without a chip the kernel is
    interpreted, which is slow but gives its values, so you can write and test it here.

    This one scales each row to a root mean square of 1, eight rows at a time.
    """)


@app.cell
def _():
    import marimo as mo
    import torch

    jax_op = torch.tpu.pallas.jax_op

    import jax
    from jax.experimental import pallas

    return jax, jax_op, mo, pallas, torch


@app.cell
def _(jax, jax_op, pallas):
    @jax_op("guide::rms_norm")
    def rms_norm(x: jax.Array, epsilon: float) -> jax.Array:
        def kernel(rows, out):
            out[...] = rows[...] * jax.lax.rsqrt((rows[...] ** 2).mean(1, keepdims=True) + epsilon)

        block = pallas.BlockSpec((8, x.shape[1]), lambda i: (i, 0))
        result = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(kernel, result, grid=(len(x) // 8,), in_specs=[block], out_specs=block)(x)

    return (rms_norm,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Its gradient

    Register one as for any custom op. It may use PyTorch's ops, or another kernel.
    """)


@app.cell
def _(mo, rms_norm, torch):
    def save(ctx, inputs, output):
        ctx.epsilon = inputs[1]
        ctx.save_for_backward(inputs[0], output)

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        scale = (x.square().mean(1, keepdim=True) + ctx.epsilon).rsqrt()
        return scale * (grad - y * (grad * y).mean(1, keepdim=True)), None

    rms_norm.register_autograd(backward, setup_context=save)

    ours = torch.randn(32, 128).to("tpu").requires_grad_()
    reference = ours.detach().cpu().requires_grad_()
    torch.nn.functional.rms_norm(reference, (128,), eps=1e-6).sin().sum().backward()

    torch.tpu.reset_stats()
    rms_norm(ours, 1e-6).sin().sum().backward()
    error = (ours.grad.cpu() - reference.grad).abs().max()
    mo.md(f"""
    The gradient is off by {error:.0e}.
    The kernel and the ops around it took **{torch.tpu.stats()["executions"]} launch**.
    """)


if __name__ == "__main__":
    app.run()
