// The error function's relatives, the normal distribution, and terms of entropies.
#include <cmath>
#include <numbers>

#include "ops/pointwise/pointwise.h"
#include "ops/support/approximation.h"

namespace systolic::ops {
namespace {

using Real = long double;
constexpr Real kRootPi = 1 / std::numbers::inv_sqrtpi_v<Real>;

// exp(x * x) * erfc(x) for x >= 0: as written while that does not overflow, then by Laplace's continued fraction.
Real scaled_erfc(Real x) {
  if (x < 10) return std::exp(x * x) * std::erfc(x);
  Real denominator = x;
  for (int k = 40; k > 0; --k) denominator = x + k / (2 * denominator);
  return 1 / (kRootPi * denominator);
}

Value erfcx(const Value& x) {
  // In t = 3 / (3 + x), which brings infinity to 0.
  static const ChebyshevSeries series(0, 1, [](Real t) { return scaled_erfc(3 / t - 3) / t; });
  const Value t = 3 / (3 + abs(x));
  const Value positive_side = t * series(t);
  return where(x < 0, 2 * exp(square(x)) - positive_side, positive_side);
}

Value log_ndtr(const Value& x) {
  const Value t = x * (std::numbers::sqrt2 / 2);
  return where(x < -1, log(erfcx(-t) * 0.5) - square(t), log1p(erfc(t) * -0.5));
}

// The z that a normal variable exceeds with probability exp(-r * r / 2), by Newton's method on the logarithm.
Real upper_quantile(Real r) {
  Real z = r;
  for (int round = 0; round < 10; ++round) {
    const Real scaled = scaled_erfc(z / std::numbers::sqrt2_v<Real>);
    z += (std::log(scaled / 2) + (r - z) * (r + z) / 2) * scaled * kRootPi / std::numbers::sqrt2_v<Real>;
  }
  return z;
}

// In the tails 2p - 1 would round p away. Their series is in log(r), from p = 0.135 down to the smallest float64.
Value ndtri(const Value& p) {
  static const ChebyshevSeries series(std::log(2.0), std::log(39.0),
                                      [](Real s) { return upper_quantile(std::exp(s)) / std::exp(s); });
  const Value r = sqrt(-2 * log(minimum(p, 1 - p)));
  const Value tail = where(eq(r, kInfinity), r, r * series(log(r)));
  return where(r <= 2, std::numbers::sqrt2 * erf_inv(2 * p - 1), where(p < 0.5, -tail, tail));
}

// Zero wherever x is, unless y is NaN.
template <Value (*logarithm)(const Value&)>
Value times_logarithm(const Value& x, const Value& y) {
  return where(eq(x, 0) & ~is_nan(y), 0, x * logarithm(y));
}

Value entropy(const Value& x) { return where(x < 0, -kInfinity, times_logarithm<log>(-x, x)); }

const Pointwise probability_ops[] = {
    {"erfinv", float_op(erf_inv, is_floating)},
    {"special_erfcx", float_op(erfcx, is_wide_float)},
    {"special_log_ndtr", float_op(log_ndtr, is_wide_float)},
    {"special_ndtri", float_op(ndtri, is_wide_float)},
    {"special_entr", float_op(entropy, is_floating)},
    {"xlogy.Tensor", float_op(times_logarithm<log>, is_floating)},
    {"special_xlog1py", float_op(times_logarithm<log1p>, is_floating)},
};

}  // namespace
}  // namespace systolic::ops
