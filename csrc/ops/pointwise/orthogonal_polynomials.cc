// The classical orthogonal polynomials, whose degree is a tensor too (DLMF 18.9).
#include "ops/pointwise/pointwise.h"
#include "ops/support/float_bits.h"
#include "ops/support/iteration.h"

namespace systolic::ops {
namespace {

// As the CPU converts it: truncated, and negative if int64 cannot hold it. A negative degree gives 0.
Value degree_of(const Value& n) { return where(n < 0x1p63, round_to_zero(n), -1); }

// The polynomial of degree k + 1 from those of degrees k and k - 1.
using Recurrence = std::function<Value(const Value& k, const Value& current, const Value& previous)>;

// Starts from 1 and `linear`, and stops early at NaN, which an overflow leads to.
Value by_recurrence(const Value& degree, const Value& linear, const Recurrence& next) {
  const auto k = [&](const Value& round) { return (round + 1).to(linear.dtype()); };
  const Value last = iterate_each(
      {linear, constant(1, linear.dtype())},
      [&](const Value& round, const Values& pair) { return (k(round) < degree) & ~is_nan(pair[0]); },
      [&](const Value& round, const Values& pair) { return Values{next(k(round), pair[0], pair[1]), pair[0]}; })[0];
  return where(degree < 0, 0, where(eq(degree, 0), 1, last));
}

// The recurrence, except where a closed form spares its rounds.
Value closed_where(const Value& is_closed, const Value& closed_form, const Value& degree, const Value& linear,
                   const Recurrence& next) {
  const Value skips = is_closed & (degree > 0);
  return where(skips, closed_form, by_recurrence(where(skips, 0, degree), linear, next));
}

// x**n for x = 1 or -1.
Value unit_power(const Value& x, const Value& n) { return where(eq(n % 2, 0), 1, x); }

// The four kinds differ only in their polynomial of degree 1, which is slope * x + offset.
template <int slope, int offset>
Value chebyshev(const Value& x, const Value& n) {
  const Value degree = degree_of(n);
  const Value linear = slope * x + offset;
  const Value angle = acos(x);
  const Value inside = cos(degree * angle) + (linear - x) * sin(degree * angle) / sin(angle);
  const Value at_ends = unit_power(x, degree) * (1 + degree * (x * linear - 1));
  const Value is_end = eq(abs(x), 1);
  return closed_where(is_end | ((abs(x) < 1) & (degree > 8)), where(is_end, at_ends, inside), degree, linear,
                      [&](const Value&, const Value& p, const Value& before) { return 2 * x * p - before; });
}

template <int slope, int offset>
Value shifted_chebyshev(const Value& x, const Value& n) {
  return chebyshev<slope, offset>(2 * x - 1, n);
}

// The physicists' polynomials have the scale 2, the probabilists' 1.
template <int scale>
Value hermite(const Value& x, const Value& n) {
  return by_recurrence(degree_of(n), scale * x, [&](const Value& k, const Value& p, const Value& before) {
    return scale * (x * p - k * before);
  });
}

Value laguerre(const Value& x, const Value& n) {
  return closed_where(eq(x, 0), full_like(x, 1), degree_of(n), 1 - x,
                      [&](const Value& k, const Value& p, const Value& before) {
                        return ((2 * k + (1 - x)) * p - k * before) / (k + 1);
                      });
}

Value legendre(const Value& x, const Value& n) {
  const Value degree = degree_of(n);
  return closed_where(eq(abs(x), 1), unit_power(x, degree), degree, x,
                      [&](const Value& k, const Value& p, const Value& before) {
                        return ((2 * k + 1) * x * p - k * before) / (k + 1);
                      });
}

const Pointwise polynomial_ops[] = {
    {"special_chebyshev_polynomial_t", float_op(chebyshev<1, 0>, is_wide_float)},
    {"special_chebyshev_polynomial_u", float_op(chebyshev<2, 0>, is_wide_float)},
    {"special_chebyshev_polynomial_v", float_op(chebyshev<2, -1>, is_wide_float)},
    {"special_chebyshev_polynomial_w", float_op(chebyshev<2, 1>, is_wide_float)},
    {"special_shifted_chebyshev_polynomial_t", float_op(shifted_chebyshev<1, 0>, is_wide_float)},
    {"special_shifted_chebyshev_polynomial_u", float_op(shifted_chebyshev<2, 0>, is_wide_float)},
    {"special_shifted_chebyshev_polynomial_v", float_op(shifted_chebyshev<2, -1>, is_wide_float)},
    {"special_shifted_chebyshev_polynomial_w", float_op(shifted_chebyshev<2, 1>, is_wide_float)},
    {"special_hermite_polynomial_h", float_op(hermite<2>, is_wide_float)},
    {"special_hermite_polynomial_he", float_op(hermite<1>, is_wide_float)},
    {"special_laguerre_polynomial_l", float_op(laguerre, is_wide_float)},
    {"special_legendre_polynomial_p", float_op(legendre, is_wide_float)},
};

}  // namespace
}  // namespace systolic::ops
