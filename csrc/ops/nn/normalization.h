// What the norms share. They differ in which axes they take statistics over.
#pragma once

#include "ops/nn/spatial.h"

namespace systolic::ops::norms {

using MaybeValue = std::optional<Value>;

inline int64_t count_over(const Value& x, const Dims& axes) { return product(pick(x.shape(), axes)); }

inline Value mean_over(const Value& x, const Dims& axes) { return sum(x, axes, keep_dims) / count_over(x, axes); }

// Both keep the reduced axes.
struct Moments {
  Value mean;
  Value variance;
};

// In two passes: the mean of the squares less the square of the mean cancels when the data is far from 0. The second
// also finds the first's rounding error, which would be all that is normalised where the elements are equal. Narrow
// floats need no such step, since their sums are exact in float32.
template <class Mean>
Moments moments(const Value& x, const Mean& mean_of, const std::function<Value(const Value&)>& expand) {
  const Value rough = mean_of(widen(x));
  const Value centered = widen(x) - expand(rough);
  const Value mean_square = mean_of(square(centered));
  if (is_narrow_float(x.dtype())) return {rough, mean_square};
  const Value error = where(is_finite(mean_square), mean_of(centered), 0);
  return {rough + error, maximum(mean_square - square(error), 0)};
}

inline Moments moments(const Value& x, const Dims& axes) {
  const int64_t count = std::max<int64_t>(count_over(x, axes), 1);
  return moments(x, [&](const Value& terms) { return sum(terms, axes, keep_dims) / count; }, std::identity{});
}

// A weight, a bias or a statistic, ready to broadcast against the input.
inline Value spread(const Value& parameter, const Dims& shape) { return reshape(widen(parameter), shape); }

inline Value scaled(const Value& x, const MaybeValue& weight, const Dims& shape) {
  return weight ? x * spread(*weight, shape) : x;
}

inline Value shifted(const Value& x, const MaybeValue& bias, const Dims& shape) {
  return bias ? x + spread(*bias, shape) : x;
}

// The gradient of x, given that of normalized = (x - mean) * inverse_std.
inline Value through_statistics(const Value& grad, const Value& normalized, const Value& inverse_std,
                                const Dims& axes) {
  return (grad - mean_over(grad, axes) - normalized * mean_over(grad * normalized, axes)) * inverse_std;
}

// Checks the parameters that are given, and returns their dtype: the input's, or float32 beside a narrower input.
inline DType parameter_dtype(const Value& x, const Dims& shape, std::initializer_list<MaybeValue> parameters) {
  check_dtype(is_floating(x.dtype()), x.dtype());
  std::optional<DType> dtype;
  for (const MaybeValue& parameter : parameters) {
    if (!parameter) continue;
    check(parameter->numel() == product(shape), "expected parameters and statistics of sizes ", shape, " for input ",
          x.shape(), " but got ", parameter->shape());
    const DType own = parameter->dtype();
    check(own == dtype.value_or(own) && (own == x.dtype() || own == compute_type(x.dtype())),
          "mixed dtype: the input is ", x.dtype(), " but a parameter is ", own, "; convert one of them with .to()");
    dtype = own;
  }
  return dtype.value_or(x.dtype());
}

// The sum of `terms` over `axes` as a parameter's gradient, if that is wanted.
inline Value parameter_gradient(int64_t wanted, const Value& terms, const Dims& axes, const Type& type) {
  return wanted != 0 ? reshape(sum(terms, axes), type.shape).to(type.dtype) : Value();
}

inline Dims per_channel(const Value& x) {
  check(x.rank() >= 2, "expected an input with a batch and a channel dimension but got ", x);
  return Dims::filled(x.rank(), 1).with(1, x.size(1));
}

}  // namespace systolic::ops::norms
