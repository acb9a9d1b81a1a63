// Bessel and Airy functions. Each is its known behaviour at zero or at infinity (DLMF 10.8, 10.17, 10.31, 10.40) times
// or plus a smooth function, and that is fitted to the standard library's values.
#include <cmath>
#include <complex>
#include <numbers>

#include "ops/pointwise/pointwise.h"
#include "ops/support/approximation.h"
#include "ops/support/float_bits.h"

namespace systolic::ops {
namespace {

using Real = long double;
using Complex = std::complex<Real>;
constexpr Real kPi = std::numbers::pi_v<Real>;

// Where the form for small arguments hands over to the one for large arguments.
constexpr double kLargeForJ = 5;
constexpr double kLargeForI = 8;
constexpr double kLargeForK = 2;

// From here on Hankel's expansion is exact to long double, and the library's values would soon overflow.
constexpr Real kAsymptotic = 25;

Complex hankel_expansion(Real order, Complex z) {
  Complex term = 1;
  Complex total = 1;
  for (int k = 1; k < 2 * kAsymptotic; ++k) {
    term *= (4 * order * order - (2 * k - 1) * (2 * k - 1)) / (Real{8} * k * z);
    total += term;
  }
  return total;
}

// A function of x > large that tends to a constant, as a series in 1 / x.
ChebyshevSeries fit_beyond(double large, const std::function<Real(Real)>& function) {
  return {0, 1 / large, [&](Real inverse) { return function(1 / inverse); }};
}

// An even function of |x| < large, as a series in x * x.
ChebyshevSeries fit_within(double large, const std::function<Real(Real)>& function) {
  return {0, large * large, [&](Real squared) { return function(std::sqrt(squared)); }};
}

// (J + iY)(x) * sqrt(x) * exp(-ix).
Complex wave_amplitude(Real order, Real x) {
  if (x > kAsymptotic)
    return std::polar(std::sqrt(2 / kPi), -kPi * (2 * order + 1) / 4) * hankel_expansion(order, {0, -x});
  return Complex(std::cyl_bessel_j(order, x), std::cyl_neumann(order, x)) * std::polar(std::sqrt(x), -x);
}

// J and Y beyond kLargeForJ, of the order thirds / 3.
template <int thirds>
std::pair<Value, Value> waves(const Value& x) {
  static const auto in_phase = fit_beyond(kLargeForJ, [](Real x) { return wave_amplitude(thirds / 3.0L, x).real(); });
  static const auto lagging = fit_beyond(kLargeForJ, [](Real x) { return wave_amplitude(thirds / 3.0L, x).imag(); });
  const Value p = in_phase(1 / x) * rsqrt(x);
  const Value q = lagging(1 / x) * rsqrt(x);
  return {p * cos(x) - q * sin(x), p * sin(x) + q * cos(x)};
}

// K(x) * exp(x) beyond kLargeForK, of the order thirds / 3.
template <int thirds>
Value scaled_k_tail(const Value& x) {
  static const auto series = fit_beyond(kLargeForK, [](Real x) {
    if (x > kAsymptotic) return std::sqrt(kPi / 2) * hankel_expansion(thirds / 3.0L, x).real();
    return std::cyl_bessel_k(thirds / 3.0L, x) * std::exp(x) * std::sqrt(x);
  });
  return series(1 / x) * rsqrt(x);
}

// From here on `order` is 0 or 1.
template <int order>
Value j_near_zero(const Value& x) {
  static const auto series =
      fit_within(kLargeForJ, [](Real x) { return std::cyl_bessel_j(order, x) / std::pow(x, order); });
  return order == 0 ? series(square(x)) : x * series(square(x));
}

template <int order>
Value bessel_j(const Value& x) {
  const Value wave = waves<3 * order>(abs(x)).first;
  return where(abs(x) <= kLargeForJ, j_near_zero<order>(x), order == 0 ? wave : sign(x) * wave);
}

template <int order>
Value bessel_y(const Value& x) {
  static const auto series = fit_within(kLargeForJ, [](Real x) {
    return (std::cyl_neumann(order, x) - 2 / kPi * std::log(x) * std::cyl_bessel_j(order, x)) * std::pow(x, order);
  });
  const Value regular = order == 0 ? series(square(x)) : series(square(x)) / x;
  const Value near_zero = regular + 2 / std::numbers::pi * log(x) * j_near_zero<order>(x);
  return where(eq(x, 0), -kInfinity, where(x <= kLargeForJ, near_zero, waves<3 * order>(x).second));
}

Value scaled_i0(const Value& x) {
  static const ChebyshevSeries head(0, kLargeForI, [](Real x) { return std::cyl_bessel_i(0, x) * std::exp(-x); });
  static const auto tail = fit_beyond(kLargeForI, [](Real x) {
    if (x > kAsymptotic) return hankel_expansion(0, -x).real() / std::sqrt(2 * kPi);
    return std::cyl_bessel_i(0, x) * std::exp(-x) * std::sqrt(x);
  });
  const Value size = abs(x);
  return where(size <= kLargeForI, head(size), tail(1 / size) * rsqrt(size));
}

template <int order>
Value bessel_i(const Value& x) {
  return exp(abs(x)) * (order == 0 ? scaled_i0(x) : bessel_i1e(x));
}

template <int order>
Value k_near_zero(const Value& x) {
  // The factor of log(x), which is -I0 or I1.
  static constexpr auto singular = [](Real x) { return (order == 0 ? -1 : 1) * std::cyl_bessel_i(order, x); };
  static const auto factor = fit_within(kLargeForK, [](Real x) { return singular(x) / std::pow(x, order); });
  static const auto rest = fit_within(kLargeForK, [](Real x) {
    return (std::cyl_bessel_k(order, x) - std::log(x) * singular(x)) * std::pow(x, order);
  });
  const Value logarithmic = log(x) * factor(square(x));
  return where(eq(x, 0), kInfinity, order == 0 ? logarithmic + rest(square(x)) : logarithmic * x + rest(square(x)) / x);
}

template <int order>
Value bessel_k(const Value& x) {
  return where(x <= kLargeForK, k_near_zero<order>(x), scaled_k_tail<3 * order>(x) * exp(-x));
}

template <int order>
Value scaled_k(const Value& x) {
  return where(x <= kLargeForK, k_near_zero<order>(x) * exp(x), scaled_k_tail<3 * order>(x));
}

Value spherical_j0(const Value& x) { return where(is_infinite(x), 0, where(eq(x, 0), 1, sin(x) / x)); }

// From Bessel functions of order 1/3 at 2/3 |x|**1.5 (DLMF 9.6). The middle reaches to where their tails begin.
Value airy_ai(const Value& x) {
  constexpr double kLow = -3.875;
  constexpr double kHigh = 2.125;
  static const ChebyshevSeries middle(kLow, kHigh, [](Real x) {
    const Real z = 2 * std::pow(std::abs(x), 1.5L) / 3;
    if (x > 0) return std::sqrt(x / 3) / kPi * std::cyl_bessel_k(1 / 3.0L, z);
    return std::sqrt(-x) / 2 * (std::cyl_bessel_j(1 / 3.0L, z) - std::cyl_neumann(1 / 3.0L, z) / std::sqrt(3.0L));
  });
  const Value root = sqrt(abs(x));
  const Value z = 2 * abs(x) * root / 3;
  const auto [j, y] = waves<1>(z);
  const Value oscillating = root * 0.5 * (j - y * std::numbers::inv_sqrt3);
  const Value decaying = root * (std::numbers::inv_sqrt3 * std::numbers::inv_pi) * scaled_k_tail<1>(z) * exp(-z);
  return where(x < kLow, oscillating, where(x > kHigh, decaying, middle(x)));
}

const Pointwise bessel_ops[] = {
    {"i0", float_op(bessel_i<0>, is_floating)},
    {"special_i0e", float_op(scaled_i0, is_floating)},
    {"special_i1", float_op(bessel_i<1>, is_floating)},
    {"special_i1e", float_op(bessel_i1e, is_floating)},
    {"special_bessel_j0", float_op(bessel_j<0>, is_wide_float)},
    {"special_bessel_j1", float_op(bessel_j<1>, is_wide_float)},
    {"special_bessel_y0", float_op(bessel_y<0>, is_wide_float)},
    {"special_bessel_y1", float_op(bessel_y<1>, is_wide_float)},
    {"special_modified_bessel_i0", float_op(bessel_i<0>, is_wide_float)},
    {"special_modified_bessel_i1", float_op(bessel_i<1>, is_wide_float)},
    {"special_modified_bessel_k0", float_op(bessel_k<0>, is_wide_float)},
    {"special_modified_bessel_k1", float_op(bessel_k<1>, is_wide_float)},
    {"special_scaled_modified_bessel_k0", float_op(scaled_k<0>, is_wide_float)},
    {"special_scaled_modified_bessel_k1", float_op(scaled_k<1>, is_wide_float)},
    {"special_spherical_bessel_j0", float_op(spherical_j0, is_wide_float)},
    {"special_airy_ai", float_op(airy_ai, is_wide_float)},
};

}  // namespace
}  // namespace systolic::ops
