// Counting values by bin.
#include <cmath>

#include "ops/index/factories.h"
#include "ops/reduce/reduction.h"
#include "ops/reduce/search.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

using Range = std::optional<std::vector<double>>;
using Weights = std::optional<Value>;

// The total weight in each of `count` bins. A bin number outside them counts nowhere.
Value tally(const Value& bins, const Weights& weights, int64_t count) {
  const Value terms = weights ? widen(flatten(*weights)) : full({bins.numel()}, 1, counting_type(bins.numel()));
  return put(Combiner::add, zeros({terms.dtype(), {count}}), flatten(bins), terms, 0);
}

Value bincount(const Value& x, const Weights& weights, int64_t min_length) {
  check(min_length >= 0, "minlength should be >= 0");
  check_dtype(is_integer(x.dtype()), x.dtype());
  if (x.shape() == Dims{0}) return zeros({DType::s64, {min_length}});
  check(x.rank() == 1, "bincount only supports 1-d non-negative integral inputs, but got sizes ", x.shape());
  check(!weights || weights->shape() == x.shape(), "weights should be 1-d and have the same length as input");
  const std::vector<int64_t> ends = read_integers(stack({amin(x, {0}), amax(x, {0})}, 0).to(DType::s64));
  check(ends[0] >= 0, "bincount only supports 1-d non-negative integral inputs, but got ", ends[0]);
  check(ends[1] < INT64_MAX, "maximum value of input overflowed, it should be < ", INT64_MAX);
  const int64_t count = std::max(ends[1] + 1, min_length);
  const Value bins = x.to(counting_type(count));
  if (!weights) return tally(bins, {}, count).to(DType::s64);
  return tally(bins, weights->dtype() == DType::f32 ? *weights : weights->to(DType::f64), count);
}
const Lowering bincount_op{"bincount", bincount};

// The outermost edges, as two scalars. An interval with no width is widened by `margin` on both sides.
std::pair<Value, Value> given_span(double low, double high, double margin, DType dtype) {
  check(std::isfinite(low) && std::isfinite(high), "range of [", low, ", ", high, "] is not finite");
  check(low <= high, "max must be larger than min, but got min ", low, " and max ", high);
  if (low < high) margin = 0;
  return {input(low - margin, dtype), input(high + margin, dtype)};
}

std::pair<Value, Value> span_of(const Value& x, double margin) {
  const Value low = amin(x, all_axes(x));
  const Value high = amax(x, all_axes(x));
  require(is_finite(low) & is_finite(high), ErrorKind::runtime, "the range of the input is not finite");
  return {where(low < high, low, low - margin), where(low < high, high, high + margin)};
}

// The CPU takes no integers, but CUDA does, and mixture-of-experts layers count their tokens so.
Value integer_histc(const Value& x, int64_t count, int64_t min, int64_t max) {
  check(min <= max, "max must be larger than min, but got min ", min, " and max ", max);
  const bool is_given = min < max || x.numel() == 0;
  const int64_t reach = INT32_MAX / 2 / count;
  const bool is_narrow = is_given && byte_width(x.dtype()) <= 4 && -reach < min && max < reach;
  const Value wide = x.to(is_narrow ? DType::s32 : DType::s64);
  const Value least = is_given ? input(min, wide.dtype()) : amin(wide, all_axes(x));
  const Value most = is_given ? input(max, wide.dtype()) : amax(wide, all_axes(x));
  const Value low = where(least < most, least, least - 1);
  const Value high = where(least < most, most, most + 1);
  const Value bins = minimum((wide - low) * count / (high - low), count - 1).to(counting_type(count));
  return tally(where((wide >= low) & (wide <= high), bins, -1), {}, count).to(x.dtype());
}

Value histc(const Value& x, int64_t count, const Number& first, const Number& last) {
  check(count > 0, "bins must be > 0, but got ", count);
  if (is_integer(x.dtype())) return integer_histc(x, count, first.integer(), last.integer());
  check_dtype(is_floating(x.dtype()), x.dtype());
  const double min = first.real();
  const double max = last.real();
  const auto [low, high] = min == max && x.numel() > 0 ? span_of(x, 1) : given_span(min, max, 1, x.dtype());
  const Value bins = minimum(((x - low) * count / (high - low)).to(counting_type(count)), count - 1);
  return tally(where((x >= low) & (x <= high), bins, -1), {}, count).to(x.dtype());
}
const Lowering histc_op{"histc", histc};

// One vector for each coordinate of the points, which run along the last axis.
Values coordinates_of(const Value& points, size_t expected) {
  check(points.rank() >= 2, "input tensor should have at least 2 dimensions, but got ", points.rank());
  check_dtype(is_floating(points.dtype()), points.dtype());
  check(points.size(-1) == static_cast<int64_t>(expected), "expected ", points.size(-1), " sequences of bins for a ",
        points.size(-1), "-dimensional histogram but got ", expected);
  Values coordinates;
  for (int64_t i = 0; i < points.size(-1); ++i) coordinates.push_back(flatten(slice_axis(points, -1, i, i + 1)));
  return coordinates;
}

Values even_edges(const Value& points, const Dims& counts, const Range& range) {
  const Values coordinates = coordinates_of(points, counts.size());
  check(!range || range->size() == 2 * counts.size(), "for a ", counts.size(),
        "-dimensional histogram range should have ", 2 * counts.size(), " elements");
  Values edges;
  for (size_t i = 0; i < counts.size(); ++i) {
    check(counts[i] > 0, "bins must be > 0, but got ", counts[i], " for dimension ", i);
    const auto [low, high] = range ? given_span((*range)[2 * i], (*range)[2 * i + 1], 0.5, points.dtype())
                             : points.numel() == 0 ? given_span(0, 1, 0, points.dtype())
                                                   : span_of(coordinates[i], 0.5);
    edges.push_back(evenly_spaced(low, high, counts[i] + 1));
  }
  return edges;
}
const Lowering even_edges_op{"_histogramdd_bin_edges", even_edges};

Value histogram_between(const Value& points, const Values& edges, const Weights& weights, bool density) {
  const Values coordinates = coordinates_of(points, edges.size());
  const Dims point_sizes = points.shape().first(points.rank() - 1);
  check(!weights || (weights->dtype() == points.dtype() && at_least_1d(*weights).shape() == point_sizes),
        "the weight tensor should have the input's dtype, ", points.dtype(), ", and the sizes ", point_sizes);
  Dims counts;
  for (const Value& edge : edges) {
    check(edge.dtype() == points.dtype() && edge.rank() == 1 && edge.numel() > 1, "bins must be a vector of ",
          points.dtype(), " with at least 2 edges, but got ", edge);
    counts.push_back(edge.numel() - 1);
  }
  Value bins = zeros({counting_type(product(counts)), {product(point_sizes)}});
  Value volumes = constant(1, compute_type(points.dtype()));
  for (size_t i = 0; i < edges.size(); ++i) {
    const Value& x = coordinates[i];
    const int64_t last = counts[i];
    const auto some_edges = [&](int64_t start, int64_t stop) { return slice_axis(edges[i], 0, start, stop); };
    // The last bin includes its right edge.
    const Value bin = minimum(insertion_points(edges[i], x, Side::right), last) - 1;
    bins = where((bins >= 0) & (x >= some_edges(0, 1)) & (x <= some_edges(last, last + 1)), bins * last + bin, -1);
    volumes = unsqueeze(volumes, -1) * (some_edges(1, last + 1) - some_edges(0, last));
  }
  const Value totals = reshape(tally(bins, weights, product(counts)), counts).to(volumes.dtype());
  return (density ? totals / sum(totals, all_axes(totals)) / volumes : totals).to(points.dtype());
}
const Lowering histogram_between_op{"_histogramdd_from_bin_tensors", histogram_between};

Value even_histogram(const Value& points, const Dims& counts, const Range& range, const Weights& weights,
                     bool density) {
  return histogram_between(points, even_edges(points, counts, range), weights, density);
}
const Lowering even_histogram_op{"_histogramdd_from_bin_cts", even_histogram};

Value as_points(const Value& x) { return reshape(x, {x.numel(), 1}); }

std::pair<Value, Value> histogram(const Value& x, const Value& edges, const Weights& weights, bool density) {
  return {histogram_between(as_points(x), {edges}, weights ? flatten(*weights) : weights, density), edges};
}
const Lowering histogram_op{"histogram.bins_tensor", histogram};
const Lowering histogram_by_count_op{
    "histogram.bin_ct", [](const Value& x, int64_t count, const Range& range, const Weights& weights, bool density) {
      return histogram(x, even_edges(as_points(x), {count}, range)[0], weights, density);
    }};

}  // namespace
}  // namespace systolic::ops
