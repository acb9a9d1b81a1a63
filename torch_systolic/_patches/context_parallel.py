"""Runs the device's attention in the ring of `context_parallel`, which knows only CUDA's three ops."""

from types import ModuleType
from typing import Any

import torch

_SEQUENCE_AXIS = 2


def apply(ring: ModuleType) -> None:
    handlers, dtensor = ring.custom_ops, ring.DTensor
    ring_forward, ring_backward = ring._templated_ring_attention, ring._templated_ring_attention_backward

    def handler(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {
            "is_causal": False,
            **dict(zip((one.name for one in op._schema.arguments), args, strict=False)),
            **kwargs,
        }
        if given.get("attn_bias") is not None or given.get("dropout_p"):
            raise NotImplementedError("attention under context_parallel takes no attn_mask and no dropout_p")
        mesh, placements = given["query"].device_mesh, given["query"].placements
        local = {name: x._local_tensor if isinstance(x, dtensor) else x for name, x in given.items()}
        if "grad_out" in local:
            results = ring_backward(mesh.get_group(), _SEQUENCE_AXIS, op, grad_out_name="grad_out", **local)
        else:
            results = ring_forward(mesh.get_group(), _SEQUENCE_AXIS, op, **local)
        return tuple(
            dtensor.from_local(x, mesh, placements if x.dim() else None) if isinstance(x, torch.Tensor) else x
            for x in results
        )

    handlers[torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default] = handler
    handlers[torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward.default] = handler
