"""Has Inductor hand over the graphs that use the device, since before 2.13 the default of `torch.compile` is fixed."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from torch_systolic._compile import routing


def apply(registry: ModuleType) -> None:
    if routing.has_choice_of_default(registry):
        return
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = vars(wrapper)["__call__"]

    def call(self: Any, graph: torch.fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        if routing.uses_device(graph, inputs):
            return routing.tpu_or_inductor(graph, inputs)
        return inductor(self, graph, inputs, **settings)

    wrapper.__call__ = call
