// Sorting, and the elements at given ranks.
#include "ops/reduce/sort.h"

#include <cmath>

#include "ops/reduce/extremes.h"
#include "ops/reduce/reduction.h"
#include "ops/reduce/scan.h"
#include "ops/support/lowering.h"

namespace systolic::ops {

Value sorts_before(const Value& a, const Value& b) { return is_floating(a.dtype()) ? ~(is_nan(a) | (a >= b)) : a < b; }

std::pair<Value, Value> sort_with_indices(const Value& x, int64_t dim, bool descending) {
  check_dtype(!is_complex(x.dtype()), x.dtype());
  const DType index_type = counting_type(length_along(x, dim));
  if (x.rank() == 0) return {x, constant(0, index_type)};
  const Values sorted = sort({x, iota(x.shape(), dim, index_type)}, dim, [&](const Values& a, const Values& b) {
    return descending ? sorts_before(b[0], a[0]) : sorts_before(a[0], b[0]);
  });
  return {sorted[0], sorted[1]};
}

namespace {

using WithIndices = std::pair<Value, Value>;

WithIndices sort_along(const Value& x, Ignored /*stable*/, int64_t dim, bool descending) {
  const auto [values, indices] = sort_with_indices(x, dim, descending);
  return {values, indices.to(DType::s64)};
}
const Lowering sort_op{"sort.stable", sort_along};

WithIndices topk(const Value& x, int64_t k, int64_t dim, bool largest) {
  check(0 <= k && k <= length_along(x, dim), "selected index k out of range: k is ", k, " but dimension ", dim, " of ",
        x, " has ", length_along(x, dim), " elements");
  check_dtype(x.dtype() != DType::pred && !is_complex(x.dtype()), x.dtype());
  if (x.rank() == 0) return {x, constant(0, DType::s64)};
  const auto oriented = [&](const Value& v) { return largest ? v : is_floating(v.dtype()) ? -v : ~v; };
  // In XLA's order a NaN with its sign bit set, which is what 0 / 0 gives, is the smallest of all.
  // And a float narrower than float32 has no kernel of its own, so it would be sorted whole.
  const Value keys = is_floating(x.dtype()) ? where(is_nan(x), NAN, widen(x)) : x;
  const auto [values, indices] = top_k(move_axis(oriented(keys), dim, -1), k);
  return {move_axis(oriented(values), -1, dim).to(x.dtype()), move_axis(indices, -1, dim).to(DType::s64)};
}
const Lowering topk_op{"topk", topk};

// The element of each row that has the rank chosen by `rank_in`, which sees the sorted rows and gives either one
// rank for all of them or one a row, with `dim` kept.
WithIndices order_statistic(const Value& x, int64_t dim, bool keep, const std::function<Value(const Value&)>& rank_in) {
  check_index(length_along(x, dim) > 0, "Expected reduction dim ", dim, " to have non-zero size.");
  const auto [values, indices] = sort_with_indices(x, dim);
  if (x.rank() == 0) return {x, indices.to(DType::s64)};
  const Value rank = rank_in(values);
  const auto picked = [&](const Value& sorted) {
    const Value kept = rank.rank() == 0 ? dynamic_slice_axis(sorted, dim, rank, 1) : take_along_axis(sorted, rank, dim);
    return keep ? kept : squeeze(kept, dim);
  };
  return {picked(values), picked(indices).to(DType::s64)};
}

WithIndices kthvalue(const Value& x, int64_t k, int64_t dim, bool keep) {
  check_dtype(x.dtype() != DType::pred, x.dtype());
  return order_statistic(x, dim, keep, [&](const Value&) {
    check(1 <= k && k <= x.size(dim), "selected number k out of range for dimension ", dim, ": k is ", k,
          " but must be from 1 to ", x.size(dim));
    return input(k - 1, counting_type(x.size(dim)));
  });
}
const Lowering kthvalue_op{"kthvalue", [](const Value& x, int64_t k, int64_t dim, bool keep) {
                             check(x.rank() > 0 || k == 1, "selected number k out of range for dimension ", dim);
                             return kthvalue(x, k, dim, keep);
                           }};

enum class Nans : uint8_t { propagate, skip };

// The lower of the two middle elements. NaNs sort last, so the first of them comes right after the numbers.
template <Nans nans>
WithIndices median_along(const Value& x, int64_t dim, bool keep) {
  check_dtype(x.dtype() != DType::pred, x.dtype());
  return order_statistic(x, dim, keep, [&](const Value& sorted) {
    const int64_t size = x.size(dim);
    if (!is_floating(x.dtype())) return constant((size - 1) / 2, counting_type(size));
    const Value numbers = count_nonzero(~is_nan(sorted), {dim}, keep_dims);
    return nans == Nans::skip ? (numbers - 1) / 2 : where(numbers < size, numbers, (size - 1) / 2);
  });
}
const Lowering median_dim_op{"median.dim", median_along<Nans::propagate>};
const Lowering nanmedian_dim_op{"nanmedian.dim", median_along<Nans::skip>};

template <Nans nans>
Value median_of(const Value& x) {
  return x.numel() == 0 ? constant(NAN, x.dtype()) : median_along<nans>(flatten(x), 0, false).first;
}
const Lowering median_op{"median", median_of<Nans::propagate>};
const Lowering nanmedian_op{"nanmedian", median_of<Nans::skip>};

// The smallest of the most frequent values, at its last occurrence: the end of the first longest run.
WithIndices mode(const Value& x, int64_t dim, bool keep) {
  return order_statistic(x, dim, keep, [&](const Value& sorted) {
    const Value position = iota(x.shape(), dim, counting_type(x.size(dim)));
    const Value starts_run = ne(sorted, pad_axis(sorted, 0, wrap_axis(dim, x.rank()), 1, -1));
    const Value run_length = position - cumulative(Combiner::max, where(starts_run, position, 0), dim);
    return extreme_with_index(Combiner::max, run_length, dim, keep_dims).second.to(position.dtype());
  });
}
const Lowering mode_op{"mode", mode};

}  // namespace
}  // namespace systolic::ops
