#include <cmath>
#include <numbers>

#include "ops/linalg/matrices.h"

namespace systolic::ops {
namespace {

// The series to degree 19 in 7 products: Horner's rule in a^4, over cubics in a.
Value exp_series(const Value& a) {
  constexpr int kPowers = 4;
  constexpr int kTerms = 20;
  Values powers{identity_matrices({}, a.size(-1), a.size(-1), a.dtype()), a};
  while (powers.size() <= kPowers) powers.push_back(precise_matmul(powers.back(), a));
  Value total;
  for (int degree = kTerms - 1; degree >= 0; --degree) {
    const Value term = powers[degree % kPowers] * (1 / std::tgamma(degree + 1));
    total = total.defined() ? total + term : term;
    if (degree > 0 && degree % kPowers == 0) total = precise_matmul(total, powers[kPowers]);
  }
  return total;
}

// Halves each matrix until the series is exact to the dtype's precision, and squares the sum as many times.
Value matrix_exp(const Value& input) {
  const Value a = widen(input);
  check_square_matrices(a);
  if (a.numel() == 0 || a.size(-1) == 1) return exp(a).to(input.dtype());
  const Value norm = amax(sum(abs(a), {-2}, keep_dims), {-1}, keep_dims);
  const double largest_norm = norm.dtype() == DType::f32 ? 3 : 1;
  const Value needed = maximum(ceil(log(norm / largest_norm) * std::numbers::log2e), 0);
  const Value halvings = where(is_finite(norm), needed, 0);
  const Values end = while_loop(
      {exp_series(a * pow(0.5, halvings)), halvings},
      [](const Values& now) { return amax(now[1], all_axes(now[1])) > 0; },
      [](const Values& now) { return Values{where(now[1] > 0, precise_matmul(now[0], now[0]), now[0]), now[1] - 1}; });
  return end[0].to(input.dtype());
}
const Lowering matrix_exp_op{"linalg_matrix_exp", matrix_exp};

}  // namespace
}  // namespace systolic::ops
