"""Has Inductor hand over the graphs that use the device, which it cannot compile.

Before PyTorch 2.13 it is the fixed default of `torch.compile`, and Trainer and Accelerate ask for it by name.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from torch_systolic._compile import routing


def apply(registry: ModuleType) -> None:
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = vars(wrapper)["__call__"]

    def call(self: Any, graph: torch.fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        if routing.uses_device(graph, inputs):
            return routing.tpu_or_inductor(graph, inputs)
        return inductor(self, graph, inputs, **settings)

    wrapper.__call__ = call
