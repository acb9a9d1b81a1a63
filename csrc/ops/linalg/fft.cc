#include <algorithm>
#include <cmath>

#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

constexpr size_t kMostAxesAtOnce = 3;

// ATen's fft_norm_mode: the result is divided by 1, the root of the number of points, or that number.
double divisor(int64_t normalization, int64_t points) {
  check(0 <= normalization && normalization <= 2, "normalization is ", normalization, " but must be 0, 1 or 2");
  return std::pow(static_cast<double>(points), static_cast<double>(normalization) / 2);
}

Dims checked_axes(const Value& x, Dims axes) {
  for (int64_t& axis : axes) axis = wrap_axis(axis, x.rank());
  check(other_axes(x.rank(), axes).size() + axes.size() == x.shape().size(), "the dimensions ", axes, " of ", x,
        " must be unique");
  return axes;
}

// XLA transforms only the last axes.
Value along(const Value& x, const Dims& axes, FftKind kind, const Dims& lengths) {
  const Dims order = other_axes(x.rank(), axes) + axes;
  return transpose(fft(transpose(x, order), kind, lengths), inverse_permutation(order));
}

Value complex_transform(Value x, Dims axes, FftKind kind) {
  while (!axes.empty()) {
    const Dims some = axes.last(std::min(axes.size(), kMostAxesAtOnce));
    x = along(x, some, kind, pick(x.shape(), some));
    axes = axes.first(axes.size() - some.size());
  }
  return x;
}

// XLA's inverse transforms have already divided by the number of points.
InMemoryOrder normalized(const Value& x, const Dims& axes, int64_t normalization, int64_t points, bool is_inverse) {
  const double factor = (is_inverse ? static_cast<double>(points) : 1) / divisor(normalization, points);
  return {factor == 1 ? x : x * factor, other_axes(x.rank(), axes) + axes};
}

InMemoryOrder fft_c2c(const Value& x, const Dims& dims, int64_t normalization, bool forward) {
  check(is_complex(x.dtype()), "expected a complex tensor but got ", x);
  Dims axes = checked_axes(x, dims);
  std::ranges::sort(axes);
  const Value result = complex_transform(x, axes, forward ? FftKind::forward : FftKind::inverse);
  return normalized(result, axes, normalization, product(pick(x.shape(), axes)), !forward);
}
const Lowering fft_c2c_op{"_fft_c2c", fft_c2c};

// The last of `dims` is the one that is halved.
InMemoryOrder fft_r2c(const Value& x, const Dims& dims, int64_t normalization, bool onesided) {
  check(x.dtype() == DType::f32 || x.dtype() == DType::f64, "expected a float32 or float64 tensor but got ", x);
  if (!onesided) return fft_c2c(x.to(complex_type(x.dtype())), dims, normalization, true);
  check(!dims.empty(), "expected at least one dimension to transform");
  const Dims axes = checked_axes(x, dims);
  const Dims inner = axes.last(std::min(axes.size(), kMostAxesAtOnce));
  const Value half = along(x, inner, FftKind::real_forward, pick(x.shape(), inner));
  const Value result = complex_transform(half, axes.first(axes.size() - inner.size()), FftKind::forward);
  return normalized(result, axes, normalization, product(pick(x.shape(), axes)), false);
}
const Lowering fft_r2c_op{"_fft_r2c", fft_r2c};

InMemoryOrder fft_c2r(const Value& x, const Dims& dims, int64_t normalization, int64_t last_size) {
  check(is_complex(x.dtype()), "expected a complex tensor but got ", x);
  check(!dims.empty() && last_size >= 1, "expected at least one dimension and one point but got ", dims, " and ",
        last_size);
  const Dims axes = checked_axes(x, dims);
  const Dims sizes = x.shape().with(axes.back(), last_size);
  const Dims inner = axes.last(std::min(axes.size(), kMostAxesAtOnce));
  const Value half = pad_axis(x, 0, axes.back(), 0, last_size / 2 + 1 - x.size(axes.back()));
  const Value partly = complex_transform(half, axes.first(axes.size() - inner.size()), FftKind::inverse);
  const Value result = along(partly, inner, FftKind::real_inverse, pick(sizes, inner));
  return normalized(result, axes, normalization, product(pick(sizes, axes)), true);
}
const Lowering fft_c2r_op{"_fft_c2r", fft_c2r};

}  // namespace
}  // namespace systolic::ops
