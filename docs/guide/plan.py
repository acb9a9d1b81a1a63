import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Planning for a TPU

    Google's TPU compiler needs no chip. `plan` records a block and compiles it for the TPU that you name, and with
    `dry=True` large tensors take no memory here. The compiler is in the package `libtpu`, which
    `pip install ".[tpu]"` adds. Without it, this notebook shows only what can be counted from the model.

    **Make the model larger** until its training step no longer fits, and then try another chip. Each change compiles
    for some seconds.
    """)


@app.cell
def _():
    import marimo as mo
    import torch
    from matplotlib.figure import Figure
    from torch import nn

    from torch_systolic.plan import MissingLibtpuError, plan

    return Figure, MissingLibtpuError, mo, nn, plan, torch


@app.cell
def _(mo):
    chip = mo.ui.dropdown(["v4", "v5e", "v5p", "v6e", "tpu7x"], value="v5e", label="Chip")
    width = mo.ui.slider(steps=[2048, 4096, 8192, 16384], value=8192, label="Width", show_value=True, debounce=True)
    layers = mo.ui.slider(1, 8, value=1, label="Layers", show_value=True, debounce=True)
    mo.hstack([chip, width, layers], justify="start", wrap=True)
    return chip, layers, width


@app.cell
def _(MissingLibtpuError, chip, layers, nn, plan, torch, width):
    def network(features, depth):
        model = nn.Sequential()
        for _ in range(depth):
            model.extend([nn.Linear(features, 4 * features), nn.ReLU(), nn.Linear(4 * features, features)])
        return model

    def training_step(model):
        optimizer = torch.optim.AdamW(model.to("tpu").parameters())
        with torch.autocast("tpu"):
            loss = model(torch.randn(1024, width.value).to("tpu")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    with torch.device("meta"):
        parameters = sum(weight.numel() for weight in network(width.value, layers.value).parameters())
    try:
        with plan(chip.value, dry=True) as planned:
            training_step(network(width.value, layers.value))
        report = planned.report
    except MissingLibtpuError:
        report = None
    return parameters, report


@app.cell(hide_code=True)
def _(Figure, parameters, report):
    bars = [("Weights", 4 * parameters, "silver"), ("With AdamW's state", 12 * parameters, "silver")]
    verdict = "not compiled"
    if report:
        verdict = "fits" if report.fits else "does not fit"
        bars.append(("Peak of the step", report.peak_bytes, "tab:green" if report.fits else "tab:red"))
        bars.append((f"Memory of {report.tpu.kind}", report.tpu.hbm_bytes, "tab:blue"))
    names, sizes, colours = zip(*bars, strict=True)
    figure = Figure(figsize=(6, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, [size / 2**30 for size in sizes], color=colours), fmt=" %.1f")
    axes.set(xlabel="GiB", title=f"{parameters / 1e9:.1f} billion parameters: {verdict}")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    figure


@app.cell(hide_code=True)
def _(chip, mo, report):
    command = f"`systolic plan --tpu {chip.value} --dry train.py`"
    with_compiler = (
        "The times are the compiler's estimates, and none has been compared with a chip. For a script of your own, "
        f"{command} prints the same report.\n\n```text\n{report}\n```"
    )
    without_compiler = (
        "**libtpu is not installed, so nothing was compiled.** The bars are a lower bound: a step also holds gradients "
        "and activations. With libtpu, the chart adds the step's peak and the chip's memory, and a report follows. "
        f"{command} prints that report for a script of your own."
    )
    mo.md(with_compiler if report else without_compiler)


if __name__ == "__main__":
    app.run()
