"""nn.LSTM, nn.GRU and nn.RNN as one loop on the device for each layer and direction (csrc/ops/nn/recurrent.cc)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import functional

from torch_systolic._kernels import derivatives, packing
from torch_systolic._kernels.composite import Kernel
from torch_systolic._runtime import modes


class _Recurrence(torch.autograd.Function):
    """Takes the arguments of systolic::recurrence. Gives the last hidden value, the last state and the outputs."""

    @staticmethod
    def forward(ctx: Any, cell: str, is_reversed: bool, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        results = torch.ops.systolic.recurrence(cell, *tensors, is_reversed)
        ctx.cell, ctx.is_reversed = cell, is_reversed
        ctx.save_for_backward(*tensors, *results[3:])
        return tuple(results[:3])

    @staticmethod
    @_disable_dynamo
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if derivatives.needs_plain_ops(gradients):
            return None, None, *_gradients_of_unrolled(ctx, gradients)

        weight, bias, projection, lengths, workspaces, hidden, *projected = ctx.saved_tensors[3:]
        of_hidden, of_state, of_gates, *others = torch.ops.systolic.recurrence_backward(
            ctx.cell, gradients[2], *gradients[:2], workspaces, weight, projection, lengths, ctx.is_reversed
        )
        of_hidden_gates = others[0] if ctx.cell == "gru" else of_gates
        of_weight = _outer_sum(of_hidden_gates, hidden)
        of_bias = None if bias is None else of_hidden_gates.sum((0, 1))
        of_projection = None if projection is None else _outer_sum(others[0], projected[0])
        return None, None, of_gates, of_hidden, of_state, of_weight, of_bias, of_projection, None


def _outer_sum(of_results: Tensor, inputs: Tensor) -> Tensor:
    return of_results.flatten(0, 1).T @ inputs.flatten(0, 1).conj()


def _gradients_of_unrolled(ctx: Any, gradients: Sequence[Tensor]) -> list[Tensor | None]:
    needs, is_recorded = ctx.needs_input_grad[2:], torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may have been computed from another, as a first state is from the weight. Through fresh views, the
        # gradient of each leaves out that path, which autograd adds by itself.
        inputs = [None if x is None else x.view_as(x) for x in ctx.saved_tensors[: len(needs)]]
        results = _unrolled(ctx.cell, ctx.is_reversed, *inputs)  # type: ignore[arg-type]
    outputs, weights = zip(
        *(pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad), strict=True
    )
    wanted: list[Any] = [x for x, is_needed in zip(inputs, needs, strict=True) if is_needed]
    found = iter(torch.autograd.grad(outputs, wanted, weights, create_graph=is_recorded, allow_unused=True))
    return [next(found) if is_needed else None for is_needed in needs]


def _unrolled(
    cell: str,
    is_reversed: bool,
    gates: Tensor,
    hidden: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same function out of ops that autograd can differentiate any number of times."""
    outputs = {}
    for time in sorted(range(len(gates)), reverse=is_reversed):
        recalled, following = functional.linear(hidden, weight, bias), state
        if cell == "lstm":
            output, following, _ = torch.ops.aten._thnn_fused_lstm_cell(gates[time], recalled, state)
        elif cell == "gru":
            output, _ = torch.ops.aten._thnn_fused_gru_cell(gates[time], recalled, hidden)
        else:
            output = (torch.tanh if cell == "rnn_tanh" else torch.relu)(gates[time] + recalled)
        if projection is not None:
            output = functional.linear(output, projection)
        if lengths is None:
            hidden, state, outputs[time] = output, following, output
        else:
            runs = (time < lengths)[:, None]
            hidden, state = output.where(runs, hidden), following.where(runs, state)
            outputs[time] = output.where(runs, 0)
    return hidden, state, torch.stack([outputs[time] for time in range(len(gates))])


def _layers(
    cell: str,
    x: Tensor,
    lengths: Tensor | None,
    first: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> Any:
    """`x` is [time, batch, features]. Gives the outputs, the last hidden values and an LSTM's last states."""
    if not modes.is_enabled("recurrent_loops"):
        return NotImplemented
    firsts = [first] if isinstance(first, Tensor) else list(first)
    directions = 1 + bidirectional
    tensors = [*firsts, *parameters]
    is_autocast = torch.is_autocast_enabled(x.device.type)
    # PyTorch's decomposition has the messages for what does not fit.
    if any(tensor.device != x.device or (tensor.dtype != x.dtype and not is_autocast) for tensor in tensors):
        return NotImplemented
    if x.dim() != 3 or x.numel() == 0 or any(one.shape[:2] != (count * directions, x.size(1)) for one in firsts):
        return NotImplemented

    each = len(parameters) // (count * directions)
    lasts = []
    for layer in range(count):
        x = functional.dropout(x, dropout, train) if layer else x
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            input_weight, weight, *rest = parameters[index * each : (index + 1) * each]
            input_bias, bias = rest[:2] if has_biases else (None, None)
            projection = rest[-1] if each % 2 else None
            gates = functional.linear(x, input_weight, input_bias)
            # Under autocast a state that is carried over stays wide, as on the CPU.
            gates = gates.to(torch.promote_types(gates.dtype, firsts[-1].dtype)) if cell in ("lstm", "gru") else gates
            state = firsts[1][index] if cell == "lstm" else gates.new_zeros(x.size(1), 1)
            others = [firsts[0][index], state, weight, bias, projection]
            others = [None if tensor is None else tensor.to(gates.dtype) for tensor in others]
            *last, output = _Recurrence.apply(cell, index % directions == 1, gates, *others, lengths)
            lasts.append(last[: len(firsts)])
            outputs.append(output)
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(last) for last in zip(*lasts, strict=True))


def _padded(cell: str, x: Tensor, *arguments: Any) -> Any:
    *others, batch_first = arguments
    results = _layers(cell, x.transpose(0, 1) if batch_first else x, None, *others)
    if results is NotImplemented or not batch_first:
        return results
    return results[0].transpose(0, 1), *results[1:]


def _packed(cell: str, data: Tensor, batch_sizes: Tensor, *arguments: Any) -> Any:
    x, lengths = packing.unpack(data, batch_sizes, False, 0, 0)
    results = _layers(cell, x, lengths.to(x.device), *arguments)
    if results is NotImplemented:
        return results
    return packing.pack(results[0], lengths, False)[0], *results[1:]


KERNELS: dict[str, Kernel] = {
    f"{cell}.{overload}": partial(kernel, cell)
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload, kernel in (("input", _padded), ("data", _packed))
}
