#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// A bfloat16 sum would lose its small terms, so everything here is computed wide.
Value shifted_below_zero(const Value& x, int64_t dim) {
  check_dtype(is_floating(x.dtype()), x.dtype());
  const Value wide = widen(x);
  return wide - amax(wide, {dim}, keep_dims);
}

Value softmax(const Value& x, int64_t dim, bool half_to_float) {
  const Value weights = exp(shifted_below_zero(x, dim));
  return (weights / sum(weights, {dim}, keep_dims)).to(half_to_float ? DType::f32 : x.dtype());
}
const Lowering softmax_op{"_softmax", softmax};

Value log_softmax(const Value& x, int64_t dim, bool half_to_float) {
  const Value shifted = shifted_below_zero(x, dim);
  return (shifted - log(sum(exp(shifted), {dim}, keep_dims))).to(half_to_float ? DType::f32 : x.dtype());
}
const Lowering log_softmax_op{"_log_softmax", log_softmax};

// A row that is masked out whole gives zeros instead of NaN.
Value safe_softmax(const Value& input, int64_t dim, std::optional<DType> dtype) {
  const Value x = input.to(dtype.value_or(input.dtype()));
  return where(eq(amax(widen(x), {dim}, keep_dims), lowest(DType::f32)), 0, softmax(x, dim, false));
}
const Lowering safe_softmax_op{"_safe_softmax", safe_softmax};

Value softmax_backward(const Value& grad, const Value& output, int64_t dim, DType input_dtype) {
  const Value g = widen(grad);
  const Value y = widen(output);
  return (y * (g - sum(contractible_mul(g, y), {dim}, keep_dims))).to(input_dtype);
}
const Lowering softmax_backward_op{"_softmax_backward_data", softmax_backward};

// With mask_type 0 the mask is [queries, keys], and with 1 it is [batch, keys]; the scores are [batch, heads, queries,
// keys].
Value masked_softmax(const Value& x, const Value& mask, std::optional<int64_t> dim, std::optional<int64_t> mask_type) {
  check(mask.dtype() == DType::pred, "Mask should be a boolean tensor but is ", mask.dtype());
  const bool per_key = mask_type == 1 && x.rank() == 4 && mask.rank() == 2;
  const Value hidden = broadcast_to(per_key ? reshape(mask, {mask.size(0), 1, 1, mask.size(1)}) : mask, x.shape());
  return softmax(where(hidden, lowest(x.dtype()), x), dim.value_or(-1), false);
}
const Lowering masked_softmax_op{"_masked_softmax", masked_softmax};

Value masked_softmax_backward(const Value& grad, const Value& output, const Value& mask, std::optional<int64_t> dim) {
  const Value visible = where(mask, 0, output);
  return where(mask, 0, softmax_backward(where(mask, 0, grad), visible, dim.value_or(-1), output.dtype()));
}
const Lowering masked_softmax_backward_op{"_masked_softmax_backward", masked_softmax_backward};

Value log_softmax_backward(const Value& grad, const Value& output, int64_t dim, DType input_dtype) {
  const Value g = widen(grad);
  return (g - contractible_mul(exp(widen(output)), sum(g, {dim}, keep_dims))).to(input_dtype);
}
const Lowering log_softmax_backward_op{"_log_softmax_backward_data", log_softmax_backward};

}  // namespace
}  // namespace systolic::ops
