"""Has the int4 and dynamic float8 recipes take weights that are on the device. They ask for other hardware by name."""

import contextvars
import importlib
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional

from torch_systolic._patches._rebinding import rebind


def apply(api: ModuleType) -> None:
    quantize, packed_tensor = api._int4_weight_only_quantize_tensor, api.Int4TilePackedTo4dTensor
    to_float8, check_hardware = (
        api._float8_dynamic_activation_float8_weight_quantize_tensor,
        api._check_hardware_support,
    )
    int_mm = importlib.import_module("torchao.kernel.intmm").safe_int_mm
    is_on_device = contextvars.ContextVar("is_on_device", default=False)

    def to_float8_anywhere(weight: torch.Tensor, config: Any) -> Any:
        context = contextvars.copy_context()
        context.run(is_on_device.set, weight.device.type == "tpu")
        return context.run(to_float8, weight, config)

    def check_other_hardware(granularities: Any) -> None:
        if not (is_on_device.get() and all(isinstance(one, api.PerTensor | api.PerRow) for one in granularities)):
            check_hardware(granularities)

    def quantize_anywhere(weight: torch.Tensor, config: Any) -> Any:
        group = config.group_size
        if weight.device.type != "tpu" or weight.size(-1) % group:
            return quantize(weight, config)
        if weight.dim() != 2 or group % 32 or config.int4_choose_qparams_algorithm != "tinygemm":
            raise ValueError(
                f"the tpu device packs matrices by 'tinygemm', in groups of a multiple of 32, but got the "
                f"sizes {list(weight.shape)}, {config.int4_choose_qparams_algorithm} and group_size={group}"
            )
        groups = functional.pad(weight.detach(), (0, 0, 0, -len(weight) % 8)).unflatten(1, (-1, group)).float()
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scale = ((high - low) / 15).clamp(min=1e-6).to(weight.dtype)
        zero = (low + 8 * scale.float()).to(weight.dtype)
        nibbles = ((groups - zero) / scale + 8).round().clamp(0, 15).to(torch.uint8).flatten(1)
        words = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 2)
        return packed_tensor(words, torch.cat([scale, zero], -1).transpose(0, 1).contiguous(), [1, group], weight.shape)

    # torchao's own prints its input to tell whether it is being traced, which would run the work so far.
    def int_mm_unread(a: torch.Tensor, b: torch.Tensor) -> Any:
        return torch._int_mm(a, b) if a.device.type == "tpu" else int_mm(a, b)

    rebind(int_mm, int_mm_unread)
    vars(api).update(
        _int4_weight_only_quantize_tensor=quantize_anywhere,
        _float8_dynamic_activation_float8_weight_quantize_tensor=to_float8_anywhere,
        _check_hardware_support=check_other_hardware,
    )
