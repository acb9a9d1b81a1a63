// Largest and smallest elements, and where they are.
#include "ops/reduce/extremes.h"

#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

void check_has_extreme(const Value& x, const Dims& axes) {
  check_dtype(!is_complex(x.dtype()), x.dtype());
  for (const int64_t axis : axes) {
    check_index(length_along(x, axis) > 0, "Expected reduction dim ", axis, " to have non-zero size.");
  }
}

}  // namespace

std::pair<Value, Value> extreme_with_index(Combiner combiner, const Value& x, int64_t dim, bool keep) {
  check_has_extreme(x, {dim});
  if (x.rank() == 0) return {x, constant(0, DType::s64)};
  const auto better = [&](const Values& a, const Values& b) {
    Value wins = combiner == Combiner::max ? a[0] > b[0] : a[0] < b[0];
    Value holds = wins | eq(a[0], b[0]);
    if (is_floating(x.dtype())) {
      wins = wins | (is_nan(a[0]) & ~is_nan(b[0]));
      holds = holds | is_nan(a[0]);
    }
    const Value first = wins | (holds & (a[1] < b[1]));
    return Values{where(first, a[0], b[0]), where(first, a[1], b[1])};
  };
  const DType index_type = counting_type(x.size(dim));
  const Values best = reduce(better, {x, iota(x.shape(), dim, index_type)},
                             {identity_of(combiner, x.dtype()), highest(index_type)}, {dim}, keep);
  return {best[0], best[1].to(DType::s64)};
}

namespace {

template <Combiner combiner>
Value extreme_over(const Value& x, const Dims& dims, bool keep) {
  check(!dims.empty() || x.numel() > 0,
        "Expected reduction dim to be specified for input.numel() == 0. Specify the reduction dim with the 'dim' "
        "argument.");
  const Dims axes = reduced_axes(x, dims);
  check_has_extreme(x, axes);
  return reduce(combiner, x, axes, keep);
}
const Lowering amax_op{"amax", extreme_over<Combiner::max>};
const Lowering amin_op{"amin", extreme_over<Combiner::min>};
const Lowering max_op{"max", [](const Value& x) { return extreme_over<Combiner::max>(x, {}, false); }};
const Lowering min_op{"min", [](const Value& x) { return extreme_over<Combiner::min>(x, {}, false); }};

std::pair<Value, Value> aminmax(const Value& x, std::optional<int64_t> dim, bool keep) {
  const Dims dims = dim ? Dims{*dim} : Dims{};
  return {extreme_over<Combiner::min>(x, dims, keep), extreme_over<Combiner::max>(x, dims, keep)};
}
const Lowering aminmax_op{"aminmax _aminmax.dim", aminmax};
const Lowering aminmax_all_op{"_aminmax", [](const Value& x) { return aminmax(x, std::nullopt, false); }};

const Lowering max_dim_op{
    "max.dim", [](const Value& x, int64_t dim, bool keep) { return extreme_with_index(Combiner::max, x, dim, keep); }};
const Lowering min_dim_op{
    "min.dim", [](const Value& x, int64_t dim, bool keep) { return extreme_with_index(Combiner::min, x, dim, keep); }};

template <Combiner combiner>
Value index_of_extreme(const Value& x, std::optional<int64_t> dim, bool keep) {
  if (dim) return extreme_with_index(combiner, x, *dim, keep).second;
  return reshape(extreme_with_index(combiner, flatten(x), 0, false).second, Dims::filled(keep ? x.rank() : 0, 1));
}
const Lowering argmax_op{"argmax", index_of_extreme<Combiner::max>};
const Lowering argmin_op{"argmin", index_of_extreme<Combiner::min>};

}  // namespace
}  // namespace systolic::ops
