// The pointwise part of one step of an LSTM or a GRU. PyTorch does the matrix products and the loop over time.
// The forward op's last result, its workspace, holds what the backward op needs.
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

}  // namespace
}  // namespace systolic::ops
