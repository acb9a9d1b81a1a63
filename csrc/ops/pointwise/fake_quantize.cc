// Rounding to an integer grid and back, for quantisation-aware training. The mask tells where gradients pass.
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

using Rounded = std::pair<Value, Value>;

Rounded fake_quantize(const Value& x, const Value& scale, const Value& zero_point, int64_t lowest, int64_t highest) {
  check_dtype(is_floating(x.dtype()), x.dtype());
  check(lowest <= highest, "quant_min is ", lowest, " but must not exceed quant_max, ", highest);
  const Value step = scale.to(DType::f32);
  const Value steps = widen(x) * (1 / step);
  const Value zero = zero_point.to(steps.dtype());
  const Value level = is_floating(zero_point.dtype()) ? round_even(steps + zero) : round_even(steps) + zero;
  return {((clamp(level, lowest, highest) - zero) * step).to(x.dtype()), (level >= lowest) & (level <= highest)};
}

Rounded per_tensor(const Value& x, Number scale, int64_t zero_point, int64_t lowest, int64_t highest) {
  check(lowest <= zero_point && zero_point <= highest, "zero_point is ", zero_point, " but must lie between ", lowest,
        " and ", highest);
  return fake_quantize(x, input(scale, DType::f32), input(zero_point, DType::s32), lowest, highest);
}
const Lowering per_tensor_op{"fake_quantize_per_tensor_affine_cachemask", per_tensor, Strides::elementwise};

Rounded per_tensor_if_enabled(const Value& x, const Value& scale, const Value& zero_point, const Value& enabled,
                              int64_t lowest, int64_t highest) {
  const Value is_on = reshape(enabled, {}) > 0;
  const auto [rounded, mask] =
      fake_quantize(x, reshape(scale, {}), reshape(zero_point, {}).to(DType::s32), lowest, highest);
  return {where(is_on, rounded, x), mask | ~is_on};
}
const Lowering per_tensor_if_enabled_op{"_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
                                        per_tensor_if_enabled, Strides::elementwise};

Rounded per_channel(const Value& x, const Value& scale, const Value& zero_point, int64_t axis, int64_t lowest,
                    int64_t highest) {
  check(0 <= axis && axis < x.rank(), "axis is ", axis, " but the input is ", x);
  check(scale.shape() == Dims{x.size(axis)} && zero_point.shape() == scale.shape(), "expected ", x.size(axis),
        " scales and zero points but got ", scale, " and ", zero_point);
  require((zero_point >= lowest) & (zero_point <= highest), ErrorKind::runtime,
          text("zero_point must lie between ", lowest, " and ", highest));
  const auto by_channel = [&](const Value& v) { return broadcast_in_dim(v, x.shape(), {axis}); };
  return fake_quantize(x, by_channel(scale), by_channel(zero_point), lowest, highest);
}
const Lowering per_channel_op{"fake_quantize_per_channel_affine_cachemask", per_channel, Strides::elementwise};

}  // namespace
}  // namespace systolic::ops
