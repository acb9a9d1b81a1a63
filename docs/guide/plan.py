import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Planning for a TPU

    `plan` records a block and tells whether it would fit on the TPU that you name. With `dry=True` large tensors take
    no memory here, and with `quick=True` the figures are torch-systolic's own estimate, which needs neither a chip nor
    Google's compiler.

    **Make the model larger** until its training step no longer fits, and then try another chip.
    """)


@app.cell
def _():
    import marimo as mo
    import torch
    from matplotlib.figure import Figure
    from torch import nn

    from torch_systolic.plan import plan

    return Figure, mo, nn, plan, torch


@app.cell
def _(mo):
    chip = mo.ui.dropdown(["v4", "v5e", "v5p", "v6e", "tpu7x"], value="v5e", label="Chip")
    width = mo.ui.slider(steps=[2048, 4096, 8192, 16384], value=4096, label="Width", show_value=True, debounce=True)
    layers = mo.ui.slider(1, 32, value=2, label="Layers", show_value=True, debounce=True)
    mo.hstack([chip, width, layers], justify="start", wrap=True)
    return chip, layers, width


@app.cell
def _(chip, layers, nn, plan, torch, width):
    def train(features, depth):
        model = nn.Sequential()
        for _ in range(depth):
            model.extend([nn.Linear(features, 4 * features), nn.ReLU(), nn.Linear(4 * features, features)])
        optimizer = torch.optim.AdamW(model.to("tpu").parameters())
        for _ in range(3):
            with torch.autocast("tpu"):
                loss = model(torch.empty(16, 1024, features).to("tpu")).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

    with plan(chip.value, dry=True, quick=True) as planned, torch.tpu.size_buckets(False):
        train(width.value, layers.value)
    report = planned.report
    return (report,)


@app.cell(hide_code=True)
def _(Figure, report):
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    curves = [[count / 2**30 for count in curve] for curve in report.timeline.values()]
    axes.stackplot(range(len(curves[0])), curves, labels=list(report.timeline), step="mid")
    axes.axhline(report.tpu.hbm_bytes / 2**30, color="tab:red", label=f"memory of {report.tpu.kind}")
    axes.set(xlabel="a step, kernel by kernel", xticks=[], ylabel="GiB", title=report.verdict.capitalize())
    figure.legend(loc="outside right upper")
    figure


@app.cell(hide_code=True)
def _(chip, mo, report):
    mo.md(
        f"For a script of your own, `systolic plan --tpu {chip.value} --dry train.py` prints the same report, and "
        f"`systolic plan --search train.py` finds the smallest slice that fits.\n\n```text\n{report}\n```"
    )


if __name__ == "__main__":
    app.run()
