#include "ops/nn/resampling.h"

namespace systolic::ops {
namespace {

// So few taps are added one by one. As an axis of their own they would fill a TPU's tiles badly.
constexpr int64_t kFewTaps = 4;

// x has the axes of `weights` from `axis` on.
Value weighted_along(const Value& x, int64_t axis, const Value& weights) {
  const Value aligned = align_at(weights.to(x.dtype()), axis, x.rank());
  return where(eq(aligned, 0), 0, x * aligned);
}

}  // namespace

Value resample(const Value& x, int64_t axis, const Taps& taps) {
  const int64_t count = taps.sources.size(1);
  if (count > kFewTaps) return sum(weighted_along(take(x, taps.sources, axis), axis, taps.weights), {axis + 1});
  const auto term = [&](int64_t k) {
    return weighted_along(take(x, slice_at(taps.sources, 1, k), axis), axis, slice_at(taps.weights, 1, k));
  };
  Value total = term(0);
  for (int64_t k = 1; k < count; ++k) total = total + term(k);
  return total;
}

Value resample_backward(const Value& grad, int64_t axis, const Taps& taps, int64_t size) {
  return put(Combiner::add, zeros({grad.dtype(), grad.shape().with(axis, size)}), taps.sources,
             weighted_along(unsqueeze(grad, axis + 1), axis, taps.weights), axis);
}

Value cubic_weight(const Value& distance, double a) {
  const Value& d = distance;
  return where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, where(d < 2, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, 0));
}

Value repeat_each(const Value& x, const Dims& times) {
  Dims runs;
  Dims kept;
  Dims sizes = x.shape();
  for (const int64_t axis : range(x.rank())) {
    kept.push_back(static_cast<int64_t>(runs.size()));
    runs.push_back(x.size(axis));
    if (times[axis] != 1) runs.push_back(times[axis]);
    sizes[axis] *= times[axis];
  }
  return reshape(broadcast_in_dim(x, runs, kept), sizes);
}

// The TPU compiler prices a sum along the short axis that a reshape would make many times higher.
Value sum_runs(const Value& x, const Dims& lengths) {
  return product(lengths) == 1 ? x : reduce_window(Combiner::add, x, {lengths, lengths});
}

}  // namespace systolic::ops
