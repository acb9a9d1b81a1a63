"""Has `FlopCounterMode` count the device's fused ops, attention as it counts CUDA's."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

Shape = Sequence[int]


def apply(counter: ModuleType) -> None:
    aten, own = torch.ops.aten, torch.ops.systolic
    count_forward, count_backward = counter.sdpa_flop_count, counter.sdpa_backward_flop_count

    def ungrouped(query: Shape, *others: Shape) -> list[Shape]:
        return [(1, *query[:-2], *shape[-2:])[-4:] for shape in (query, *others)]

    def attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> Any:
        return count_forward(*ungrouped(query, key, value))

    def attention_backward(grad: Shape, query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> Any:
        return count_backward(*ungrouped(grad, query, key, value))

    formulas: dict[Any, Any] = {
        aten._scaled_dot_product_fused_attention_overrideable: attention,
        aten._scaled_dot_product_fused_attention_overrideable_backward: attention_backward,
        own.ragged_dot: lambda a, b, *_, **__: 2 * a[0] * a[1] * b[-1],
        own.logit_totals: lambda x, weight, *_, **__: 2 * x[0] * x[1] * weight[0],
        own.logit_totals_backward: lambda *a, **__: (6 if a[-1] else 4) * a[2][0] * a[2][1] * a[3][0],
    }
    for op, formula in formulas.items():
        if op not in counter.flop_registry:
            counter.register_flop_formula(op)(formula)
