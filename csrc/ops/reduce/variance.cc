#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

enum class Spread : uint8_t { variance, deviation };

// A power of two for each group, which keeps the squares of its deviations from overflowing or vanishing. The CPU needs
// none: it sums float32 in float64.
Value factor_into_range(const Value& deviations, const Dims& axes) {
  const Value largest = amax(abs(deviations), axes, keep_dims);
  return where(largest > 0x1p40, 0x1p-80, where(largest < 0x1p-40, 0x1p80, full_like(largest, 1)));
}

// Measured from the first element of each group, so that equal elements give exactly 0, which the gradient of std
// tests for, and a large mean costs no precision.
Value from_first(const Value& x, const Dims& axes) {
  Dims first = x.shape();
  for (const int64_t axis : axes) first[axis] = std::min<int64_t>(first[axis], 1);
  return x - slice(x, Dims::filled(x.rank(), 0), first);
}

Value squared_deviations(const Value& x, const Dims& axes, bool keep) {
  return sum(square(x - sum(x, axes, keep_dims) / product(pick(x.shape(), axes))), axes, keep);
}

template <Spread spread>
std::pair<Value, Value> spread_and_mean(const Value& input, const std::optional<Dims>& dims,
                                        std::optional<double> correction, bool keep) {
  check(is_inexact(input.dtype()), "std and var only support floating point and complex dtypes, not ", input.dtype());
  const Value x = widen(input);
  const Dims axes = reduced_axes(x, dims);
  const auto count = static_cast<double>(product(pick(x.shape(), axes)));
  const Value shifted = from_first(x, axes);
  const Value factor = factor_into_range(shifted, axes);
  Value total = squared_deviations(real(shifted) * factor, axes, keep);
  if (is_complex(x.dtype())) total = total + squared_deviations(imag(shifted) * factor, axes, keep);
  const Value variance = total / Number(count == 0 ? 0 : std::max(count - correction.value_or(1), 0.0));
  const Value unit = 1 / reshape(factor, variance.shape());
  return {(spread == Spread::variance ? variance * unit * unit : sqrt(variance) * unit).to(real_type(input.dtype())),
          (sum(x, axes, keep) / count).to(input.dtype())};
}
const Lowering var_mean_op{"var_mean.correction", spread_and_mean<Spread::variance>};
const Lowering std_mean_op{"std_mean.correction", spread_and_mean<Spread::deviation>};

template <Spread spread>
Value spread_alone(const Value& x, const std::optional<Dims>& dims, std::optional<double> correction, bool keep) {
  return spread_and_mean<spread>(x, dims, correction, keep).first;
}
const Lowering var_op{"var.correction", spread_alone<Spread::variance>};
const Lowering std_op{"std.correction", spread_alone<Spread::deviation>};

}  // namespace
}  // namespace systolic::ops
