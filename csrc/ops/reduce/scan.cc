// Running sums, products and extremes.
#include "ops/reduce/scan.h"

#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// Reaches from each element back to the first. That reads as quadratic work, but XLA knows this very window for a
// scan and rewrites it as a tree.
Window prefix_window(const Value& x, int64_t dim) {
  const int64_t axis = wrap_axis(dim, x.rank());
  return {.sizes = Dims::filled(x.rank(), 1).with(axis, x.size(axis)),
          .pad_before = Dims::filled(x.rank(), 0).with(axis, x.size(axis) - 1)};
}

}  // namespace

Value cumulative(Combiner combiner, const Value& x, int64_t dim) {
  return length_along(x, dim) < 2 ? x : reduce_window(combiner, x, prefix_window(x, dim));
}

namespace {

template <Combiner combiner>
Value running_total(const Value& x, int64_t dim, std::optional<DType> dtype) {
  const DType result = total_type(x, dtype);
  check_dtype(result != DType::pred, result);
  const bool counts = x.dtype() == DType::pred && is_integer(result);
  return cumulative(combiner, counts ? x.to(counting_type(x.numel())) : widen(x.to(result)), dim).to(result);
}
const Lowering cumsum_op{"cumsum", running_total<Combiner::add>};
const Lowering cumprod_op{"cumprod", running_total<Combiner::multiply>};

// Of equal extremes the latest counts, and so does the latest NaN.
template <Combiner combiner>
std::pair<Value, Value> running_extreme(const Value& x, int64_t dim) {
  check_dtype(!is_complex(x.dtype()), x.dtype());
  const Value extremes = cumulative(combiner, x, dim);
  if (x.rank() == 0) return {x, constant(0, DType::s64)};
  const Value records = where(eq(x, extremes) | is_nan(x), iota(x.shape(), dim, counting_type(x.size(dim))), 0);
  return {extremes, cumulative(Combiner::max, records, dim).to(DType::s64)};
}
template <Combiner combiner>
void running_extreme_into(const Value& x, const Target& values, const Target& indices, int64_t dim) {
  const auto [extremes, positions] = running_extreme<combiner>(x, dim);
  values.assign(extremes);
  indices.assign(positions);
}
const Lowering cummax_op{"_cummax_helper", running_extreme_into<Combiner::max>};
const Lowering cummin_op{"_cummin_helper", running_extreme_into<Combiner::min>};

Values add_exponentials(const Values& a, const Values& b) {
  const Value ascending = real(a[0]) < real(b[0]);
  const Value low = where(ascending, a[0], b[0]);
  const Value high = where(ascending, b[0], a[0]);
  // Equal infinities have no difference.
  const Value same_infinity = eq(real(low), real(high)) & ~is_finite(real(high));
  return {where(same_infinity, high, high + log1p(exp(low - high)))};
}

Value logcumsumexp(const Value& x, int64_t dim) {
  check_dtype(is_inexact(x.dtype()), x.dtype());
  if (length_along(x, dim) < 2) return x;
  const Value wide = widen(x);
  return reduce_window(add_exponentials, {wide}, {lowest(wide.dtype())}, prefix_window(x, dim))[0].to(x.dtype());
}
const Lowering logcumsumexp_op{"_logcumsumexp", logcumsumexp};

}  // namespace
}  // namespace systolic::ops
