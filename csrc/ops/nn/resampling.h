// A sparse linear map along one axis, of which interpolation and adaptive averaging are made.
#pragma once

#include "ops/nn/spatial.h"

namespace systolic::ops {

// Output i is the sum over k of weights[i, k] * input[sources[i, k]]. A tap of weight 0 adds nothing, even to a NaN.
struct Taps {
  Value sources;
  Value weights;
};

Value resample(const Value& x, int64_t axis, const Taps& taps);
// The transpose, onto an axis of `size` elements.
Value resample_backward(const Value& grad, int64_t axis, const Taps& taps, int64_t size);

// Keys' cubic convolution kernel at a distance that is not negative, and the `a` that PyTorch gives it.
Value cubic_weight(const Value& distance, double a);
inline constexpr double kCubicSharpness = -0.75;

// Each element `times[axis]` in a row along each axis, and the transpose of that.
Value repeat_each(const Value& x, const Dims& times);
Value sum_runs(const Value& x, const Dims& lengths);

}  // namespace systolic::ops
