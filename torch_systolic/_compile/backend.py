"""The Dynamo backend "tpu"."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node

from torch_systolic._compile import checkpointing, placement, segment
from torch_systolic._compile.routine import GraphRunner

# Inductor's. They choose among its kernels and launch schemes, and so mean nothing here.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def tpu(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    if mode is not None and mode not in _MODES:
        raise RuntimeError(f"Unrecognized mode={mode}, should be one of: {', '.join(_MODES)}")
    if flags := [name for name in options or () if name.startswith("xla_")]:
        raise RuntimeError(
            f"a graph is compiled together with the code around it, so it cannot have {flags[0]} to itself; "
            "run the step inside `with torch.tpu.compiler.custom_compiler_options({...}):`"
        )

    def forward(module: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        checkpointing.describe_saved_draws(module.graph)
        device = placement.device_of(module) or torch.device("tpu")

        def tracing_all_but(untraceable: Collection[Node]) -> GraphRunner:
            return GraphRunner(module, lambda nodes: segment.arrange(nodes, device, untraceable))

        if not (collectives := list(filter(placement.is_collective, module.graph.nodes))):
            return tracing_all_but(())
        from torch_systolic.distributed._spmd import GraphWithCollectives

        return GraphWithCollectives(module.graph, collectives, tracing_all_but)

    def backward(module: GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
        checkpointing.fence_recomputation(module.graph)
        return forward(module, inputs)

    # There are no decompositions: every op reaches the lowering that eager mode uses.
    compiler = aot_autograd(fw_compiler=forward, bw_compiler=backward, keep_inference_input_mutations=True)
    return compiler(graph, example_inputs)
