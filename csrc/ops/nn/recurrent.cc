// The pointwise part of one step of an LSTM or a GRU, and the loop over time of a whole recurrent layer.
// A cell's last result, its workspace, holds what the backward op needs.
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

using MaybeValue = std::optional<Value>;

template <size_t count>
std::array<Value, count> split_gates(const Value& gates) {
  const int64_t width = gates.size(1) / static_cast<int64_t>(count);
  std::array<Value, count> parts;
  for (int64_t i = 0; i < std::ssize(parts); ++i) parts[i] = widen(slice_axis(gates, 1, i * width, (i + 1) * width));
  return parts;
}

Value biased_gates(const Value& gates, const MaybeValue& bias, const Value& state, int64_t count) {
  check(state.rank() == 2 && gates.shape() == Dims{state.size(0), count * state.size(1)}, "expected ", count,
        " gates for each element of the state ", state, " but got ", gates);
  return bias ? widen(gates) + reshape(widen(*bias), {gates.size(1)}) : widen(gates);
}

// The derivatives, from the functions' values.
Value logistic_slope(const Value& y) { return conj(y * (1 - y)); }
Value tanh_slope(const Value& y) { return conj(1 - square(y)); }

Value bias_gradient(bool has_bias, const Value& of_gates, DType dtype) {
  return has_bias ? sum(of_gates, {0}).to(dtype) : Value();
}

std::array<Value, 3> lstm_cell(const Value& input_gates, const Value& hidden_gates, const Value& cell,
                               const MaybeValue& input_bias, const MaybeValue& hidden_bias) {
  const auto gates =
      split_gates<4>(biased_gates(input_gates, input_bias, cell, 4) + biased_gates(hidden_gates, hidden_bias, cell, 4));
  const Value in = logistic(gates[0]);
  const Value forget = logistic(gates[1]);
  const Value candidate = tanh(gates[2]);
  const Value out = logistic(gates[3]);
  const Value next = forget * widen(cell) + in * candidate;
  const DType dtype = cell.dtype();
  return {(out * tanh(next)).to(dtype), next.to(dtype), concatenate({in, forget, candidate, out}, 1).to(dtype)};
}
const Lowering lstm_cell_op{"_thnn_fused_lstm_cell", lstm_cell};

std::array<Value, 3> lstm_cell_backward(const MaybeValue& hidden_grad, const MaybeValue& next_grad, const Value& cell,
                                        const Value& next, const Value& workspace, bool has_bias) {
  if (!hidden_grad && !next_grad) return {};
  const auto [in, forget, candidate, out] = split_gates<4>(workspace);
  const Value of_hidden = widen(hidden_grad.value_or(zeros_like(cell)));
  const Value squashed = tanh(widen(next));
  const Value of_next = widen(next_grad.value_or(zeros_like(cell))) + of_hidden * conj(out) * tanh_slope(squashed);
  const Value of_gates =
      concatenate({of_next * conj(candidate) * logistic_slope(in), of_next * conj(widen(cell)) * logistic_slope(forget),
                   of_next * conj(in) * tanh_slope(candidate), of_hidden * conj(squashed) * logistic_slope(out)},
                  1);
  const DType dtype = cell.dtype();
  return {of_gates.to(dtype), (of_next * conj(forget)).to(dtype), bias_gradient(has_bias, of_gates, dtype)};
}
const Lowering lstm_cell_backward_op{"_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward};

std::pair<Value, Value> gru_cell(const Value& input_gates, const Value& hidden_gates, const Value& state,
                                 const MaybeValue& input_bias, const MaybeValue& hidden_bias) {
  const auto from_input = split_gates<3>(biased_gates(input_gates, input_bias, state, 3));
  const auto from_hidden = split_gates<3>(biased_gates(hidden_gates, hidden_bias, state, 3));
  const Value hidden = widen(state);
  const Value reset = logistic(from_input[0] + from_hidden[0]);
  const Value keep = logistic(from_input[1] + from_hidden[1]);
  const Value candidate = tanh(from_input[2] + reset * from_hidden[2]);
  return {(candidate + keep * (hidden - candidate)).to(state.dtype()),
          concatenate({reset, keep, candidate, hidden, from_hidden[2]}, 1).to(state.dtype())};
}
const Lowering gru_cell_op{"_thnn_fused_gru_cell", gru_cell};

std::array<Value, 5> gru_cell_backward(const Value& grad, const Value& workspace, bool has_bias) {
  const auto [reset, keep, candidate, hidden, recalled] = split_gates<5>(workspace);
  const Value g = widen(grad);
  const Value of_keep = g * conj(hidden - candidate) * logistic_slope(keep);
  const Value of_candidate = g * conj(1 - keep) * tanh_slope(candidate);
  const Value of_reset = of_candidate * conj(recalled) * logistic_slope(reset);
  const Value of_input_gates = concatenate({of_reset, of_keep, of_candidate}, 1);
  const Value of_hidden_gates = concatenate({of_reset, of_keep, of_candidate * conj(reset)}, 1);
  const DType dtype = grad.dtype();
  return {of_input_gates.to(dtype), of_hidden_gates.to(dtype), (g * conj(keep)).to(dtype),
          bias_gradient(has_bias, of_input_gates, dtype), bias_gradient(has_bias, of_hidden_gates, dtype)};
}
const Lowering gru_cell_backward_op{"_thnn_fused_gru_cell_backward", gru_cell_backward};

// The sequences of a batch. Past its length, each keeps its state and gives zeros.
struct Batch {
  MaybeValue lengths;

  Value while_running(const Value& time, const Value& then, const Value& otherwise) const {
    return lengths ? where(unsqueeze(time < lengths->to(DType::s32), 1), then, otherwise) : then;
  }
  Value or_zeros(const Value& time, const Value& x) const { return while_running(time, x, zeros_like(x)); }
};

Value times(const Value& rows, const Value& matrix, int64_t axis) {
  return dot(rows, matrix, {{1}, {axis}}, matmul_precision());
}

// The next hidden value and state, and the workspace. Only an LSTM changes its state.
std::array<Value, 3> advance(std::string_view cell, const Value& from_input, const Value& from_hidden,
                             const Value& hidden, const Value& state) {
  if (cell == "lstm") {
    const auto [output, next, gates] = lstm_cell(from_input, from_hidden, state, {}, {});
    return {output, next, concatenate({gates, state, next}, 1)};
  }
  if (cell == "gru") {
    const auto [output, workspace] = gru_cell(from_input, from_hidden, hidden, {}, {});
    return {output, state, workspace};
  }
  const Value total = biased_gates(from_input, {}, hidden, 1) + widen(from_hidden);
  const Value output = (cell == "rnn_tanh" ? tanh(total) : maximum(total, 0)).to(hidden.dtype());
  return {output, state, output};
}

// The gradients of the gates from the input and from the hidden value, of that value itself, and of the state.
std::array<Value, 4> retreat(std::string_view cell, const Value& of_output, const Value& of_state,
                             const Value& workspace) {
  const int64_t width = of_output.size(1);
  if (cell == "lstm") {
    const auto part = [&](int64_t start, int64_t stop) {
      return slice_axis(workspace, 1, start * width, stop * width);
    };
    const auto all = lstm_cell_backward(of_output, of_state, part(4, 5), part(5, 6), part(0, 4), false);
    return {all[0], all[0], {}, all[1]};
  }
  if (cell == "gru") {
    const auto all = gru_cell_backward(of_output, workspace, false);
    return {all[0], all[1], all[2], of_state};
  }
  const Value of_gates = cell == "rnn_tanh" ? (widen(of_output) * tanh_slope(widen(workspace))).to(of_output.dtype())
                                            : where(workspace <= 0, zeros_like(of_output), of_output);
  return {of_gates, of_gates, {}, of_state};
}

// One direction of one layer, whose `cell` is "lstm", "gru", "rnn_tanh" or "rnn_relu".
// Gives the last hidden value and state, then by time: the outputs, the workspaces, the hidden values that went in,
// and what was projected, if anything. `gates` is the input's share, [time, batch, gates].
Values recurrence(std::string_view cell, const Value& gates, const Value& first_hidden, const Value& first_state,
                  const Value& weight, const MaybeValue& bias, const MaybeValue& projection, const MaybeValue& lengths,
                  bool is_reversed) {
  const Batch batch{lengths};
  return scan({first_hidden, first_state}, {iota(gates.size(0)), gates}, is_reversed, [&](const Values& now) {
    const Value &hidden = now[0], &state = now[1], &time = now[2];
    const Value product = times(hidden, weight, 1);
    const auto [raw, next, workspace] = advance(cell, now[3], bias ? product + *bias : product, hidden, state);
    const Value output = projection ? times(raw, *projection, 1) : raw;
    Values results{batch.while_running(time, output, hidden), batch.while_running(time, next, state),
                   batch.or_zeros(time, output), workspace, hidden};
    if (projection) results.push_back(batch.or_zeros(time, raw));
    return results;
  });
}
const Lowering recurrence_op{
    "recurrence(str cell, Tensor gates, Tensor hidden, Tensor state, Tensor weight, Tensor? bias, Tensor? projection, "
    "Tensor? lengths, bool is_reversed) -> Tensor[]",
    recurrence};

// Gives the gradients of the first hidden value and state, then by time: those of the input's gates, of the hidden
// value's gates for a GRU, and of the projection's result, if any. The weights' follow from these in one product each.
Values recurrence_backward(std::string_view cell, const Value& of_outputs, const Value& of_last_hidden,
                           const Value& of_last_state, const Value& workspaces, const Value& weight,
                           const MaybeValue& projection, const MaybeValue& lengths, bool is_reversed) {
  const Batch batch{lengths};
  const Values sequences{iota(workspaces.size(0)), of_outputs, workspaces};
  return scan({of_last_hidden, of_last_state}, sequences, !is_reversed, [&](const Values& now) {
    const Value &of_hidden = now[0], &of_state = now[1], &time = now[2];
    const Value of_output = of_hidden + now[3];
    const auto [of_gates, of_hidden_gates, direct, of_earlier_state] =
        retreat(cell, projection ? times(of_output, conj(*projection), 0) : of_output, of_state, now[4]);
    const Value through_gates = times(of_hidden_gates, conj(weight), 0);
    Values results{batch.while_running(time, direct.defined() ? through_gates + direct : through_gates, of_hidden),
                   batch.while_running(time, of_earlier_state, of_state), batch.or_zeros(time, of_gates)};
    if (cell == "gru") results.push_back(batch.or_zeros(time, of_hidden_gates));
    if (projection) results.push_back(batch.or_zeros(time, of_output));
    return results;
  });
}
const Lowering recurrence_backward_op{
    "recurrence_backward(str cell, Tensor of_outputs, Tensor of_hidden, Tensor of_state, Tensor workspaces, "
    "Tensor weight, Tensor? projection, Tensor? lengths, bool is_reversed) -> Tensor[]",
    recurrence_backward};

}  // namespace
}  // namespace systolic::ops
