"""Tells DTensor that the device's attention can be sharded by batch or by head."""

from types import ModuleType
from typing import Any

import torch


def apply(dtensor: ModuleType) -> None:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec
    from torch.distributed.tensor.experimental._register_sharding import register_sharding

    whole, shard, aten = dtensor.Replicate(), dtensor.Shard, torch.ops.aten

    def ways(query: Any, key: Any, bias: Any) -> list[tuple[Any, Any, list[Any]]]:
        """For each, the placement of the queries and their kin, that of the log-sum-exp, and that of any bias."""
        found = [(whole, whole, [whole] * (bias is not None))]
        for axis in range(-query.ndim, -2):
            # Heads that share keys must stay with them.
            if query.shape[axis] != key.shape[axis] and key.shape[axis] % query.mesh.size():
                continue
            repeats = bias is None or bias.ndim < -axis or bias.shape[axis] == 1
            of_bias = [whole if repeats else shard(bias.ndim + axis)] * (bias is not None)
            found.append((shard(query.ndim + axis), shard(4 + axis), of_bias))
        return found

    def forward(query: Any, key: Any, _value: Any, bias: Any = None, *_: Any, **__: Any) -> Any:
        return [
            ([rows, totals, None, None, None, None, whole, whole, None], [rows, rows, rows, *of_bias])
            for rows, totals, of_bias in ways(query, key, bias)
        ]

    def backward(_grad: Any, query: Any, key: Any, _value: Any, bias: Any, *others: Any, **__: Any) -> Any:
        rest = [whole for other in others[3:] if isinstance(other, DTensorSpec)]
        return [
            ([rows, rows, rows, None], [rows, rows, rows, rows, *of_bias, rows, totals, *rest])
            for rows, totals, of_bias in ways(query, key, bias)
        ]

    register_sharding(aten._scaled_dot_product_fused_attention_overrideable.default)(forward)
    register_sharding(aten._scaled_dot_product_fused_attention_overrideable_backward.default)(backward)
