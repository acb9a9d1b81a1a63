"""Has Inductor hand over the graphs that use the device, which it cannot compile.

Before PyTorch 2.13 it is the fixed default of `torch.compile`, and Trainer and Accelerate ask for it by name.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

# Each compiles the graphs that it wants, and gives None for others. The compiler, a higher layer, adds its own.
takers: list[Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[..., Any] | None]] = []


def apply(registry: ModuleType) -> None:
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = vars(wrapper)["__call__"]

    def call(self: Any, graph: torch.fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        for take in takers:
            if (compiled := take(graph, inputs)) is not None:
                return compiled
        return inductor(self, graph, inputs, **settings)

    wrapper.__call__ = call
