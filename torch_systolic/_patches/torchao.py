"""Has the int4 and dynamic float8 recipes take weights that are on the device. They ask for other hardware by name.

The layout of packed int4 weights is each backend's own, but torchao slices them as if it were CUDA's. So slices of ours
are taken here.
"""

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
    handlers, aten = packed_tensor._ATEN_OP_TABLE[packed_tensor], torch.ops.aten
    slice_others, copy_alike = handlers[aten.slice.Tensor], handlers[aten.copy_.default]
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

    def slice_any(op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _slice(*args, **kwargs) if _is_ours(args[0]) else slice_others(op, types, args, kwargs)

    def copy_any(op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        target, source, *others = args
        if type(source) is type(target) and _is_ours(source) and _is_ours(target) and source.shape == target.shape:
            words = source.qdata.reshape(target.qdata.shape)
            source = type(source)(words, source.scale_and_zero, source.block_size, source.shape, source.act_pre_scale)
        return copy_alike(op, types, (target, source, *others), kwargs)

    packed_tensor.implements(aten.slice.Tensor)(slice_any)
    packed_tensor.implements(aten.copy_.default)(copy_any)
    rebind(int_mm, int_mm_unread)
    vars(api).update(
        _int4_weight_only_quantize_tensor=quantize_anywhere,
        _float8_dynamic_activation_float8_weight_quantize_tensor=to_float8_anywhere,
        _check_hardware_support=check_other_hardware,
    )


def _is_ours(weight: Any) -> bool:
    """Also once it is on the CPU. torchao's own packing ends in a size of 4."""
    return bool(weight.qdata.dim() == 4 and weight.qdata.size(3) == 1)


def _slice(weight: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    """A view. Our words are in row order, with 8 columns in each, and with the rows padded to a multiple of 8."""
    size, dim, group = weight.size(dim), dim % 2, weight.block_size[1]
    start, end, step = slice(start, end, step).indices(size)
    end, unit = max(start, end), group if dim else 8
    if step != 1 or start % unit or (end % unit and end != size):
        raise ValueError(
            f"cannot take {start}:{end}:{step} of an int4 weight's dimension {dim}; use multiples of {unit}"
        )
    words, scales, input_scales = weight.qdata, weight.scale_and_zero, weight.act_pre_scale
    if dim == 0:
        first, last = start // 8, -(-end // 8)
        words, scales, shape = words[first:last], scales[:, 8 * first : 8 * last], [end - start, weight.size(1)]
    else:
        words = words.view(len(words), 8, weight.size(1) // 8, 1)[:, :, start // 8 : end // 8]
        scales, shape = scales[start // group : end // group], [weight.size(0), end - start]
        input_scales = None if input_scales is None else input_scales[..., start:end]
    return type(weight)(words, scales, weight.block_size, torch.Size(shape), input_scales)
