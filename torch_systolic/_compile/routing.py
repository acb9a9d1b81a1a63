"""Makes plain `torch.compile` choose its backend by device, without importing Dynamo before the program does."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_systolic._patches import inductor


def install() -> None:
    inductor.takers.append(lambda graph, inputs: tpu_or_inductor(graph, inputs) if uses_device(graph, inputs) else None)
    wrapt.register_post_import_hook(_become_default, "torch._dynamo.backends.registry")


def _become_default(registry: ModuleType) -> None:
    # A default that the program has chosen stays. Before PyTorch 2.13 there is no choice, and `_patches` serves.
    if hasattr(registry, "set_default_backend") and registry.get_default_backend() == "inductor":
        registry.set_default_backend(tpu_or_inductor)


def tpu_or_inductor(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend "tpu" for a graph that has a tensor on the device, and Inductor for any other."""
    if uses_device(graph, example_inputs):
        from torch_systolic._compile.backend import tpu

        return tpu(graph, example_inputs, mode=mode, options=options)
    compiled: Callable[..., Any] = torch._TorchCompileInductorWrapper(mode, options, None)(graph, example_inputs)
    return compiled


def uses_device(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> bool:
    values = [example_inputs, [node.meta.get("example_value") for node in graph.graph.nodes]]
    return any(isinstance(x, torch.Tensor) and x.device.type == "tpu" for x in torch.utils._pytree.tree_leaves(values))
