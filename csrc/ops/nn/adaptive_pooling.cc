// Pools whose windows follow from the output's size: adaptive and fractional. Also unpooling.
#include <limits>
#include <numeric>

#include "ops/nn/maxima.h"
#include "ops/nn/resampling.h"

namespace systolic::ops {
namespace {

// Output i covers the inputs from floor(i * from / to) up to ceil((i + 1) * from / to).
struct Bins {
  Bins(int64_t from, int64_t to) {
    const int64_t longest = ceil_div(from + to - std::gcd(from, to), to);
    const Value i = iota({to, 1}, 0, (from + 1) * to <= std::numeric_limits<int32_t>::max() ? DType::s32 : DType::s64);
    const Value start = (i * from / to).to(DType::s32);
    length = (((i + 1) * from + (to - 1)) / to).to(DType::s32) - start;
    step = iota({to, longest}, 1);
    members = start + minimum(step, length - 1);
  }

  Taps averaging(DType dtype) const { return {members, where(step < length, 1 / length.to(dtype), 0)}; }

  Value length;
  Value step;
  // One row for each bin. A short bin repeats its last member.
  Value members;
};

Dims pooled_shape(const Type& x, const Dims& output_size, int64_t spatial) {
  check(std::ssize(output_size) == spatial, "output_size must have ", spatial, " values but is ", output_size);
  check(std::ranges::min(output_size) >= 0, "elements of output_size must be greater than or equal to 0 but received ",
        output_size);
  check((x.rank() == spatial + 1 || x.rank() == spatial + 2) && product(x.shape.last(spatial)) > 0, "Expected ",
        spatial + 1, "D or ", spatial + 2, "D input to have non-zero size for non-batch dimensions, but got ", x.shape);
  check_dtype(is_floating(x.dtype), x.dtype);
  return with_last(x.shape, output_size);
}

// The length of each axis that is pooled to one bin, and 1 for the others. Bins that merely happen to divide an axis
// get no program of their own, so that sizes which change can share a padded one.
Dims whole_lengths(const Dims& input, const Dims& output) {
  Dims lengths;
  for (size_t i = 0; i < input.size(); ++i) lengths.push_back(output[i] == 1 ? input[i] : 1);
  return lengths;
}

template <int64_t spatial>
Value adaptive_avg_pool(const Value& x, const Dims& output_size) {
  const Dims shape = pooled_shape(x.type(), output_size, spatial);
  if (product(shape) == 0) return zeros({x.dtype(), shape});
  const Dims lengths = whole_lengths(x.shape(), shape);
  Value y = sum_runs(widen(x), lengths) / product(lengths);
  for (const int64_t axis : range(x.rank() - spatial, x.rank())) {
    if (y.size(axis) != shape[axis]) y = resample(y, axis, Bins(y.size(axis), shape[axis]).averaging(y.dtype()));
  }
  return y.to(x.dtype());
}
const Lowering adaptive_avg_pool2d_op{"_adaptive_avg_pool2d adaptive_avg_pool2d.out", adaptive_avg_pool<2>,
                                      Strides::like_image};
const Lowering adaptive_avg_pool3d_op{"_adaptive_avg_pool3d adaptive_avg_pool3d.out", adaptive_avg_pool<3>};

template <int64_t spatial>
Value adaptive_avg_pool_backward(const Value& grad, const Type& x) {
  check(grad.rank() == x.rank() && grad.rank() > spatial, "the gradient ", grad, " does not suit the input ", x);
  check_gradient(grad, {x.dtype, pooled_shape(x, grad.shape().last(spatial), spatial)});
  if (grad.numel() == 0) return zeros(x);
  const Dims lengths = whole_lengths(x.shape, grad.shape());
  Value g = widen(grad) / product(lengths);
  for (const int64_t axis : range(x.rank() - spatial, x.rank())) {
    const int64_t from = x.shape[axis];
    const int64_t to = grad.size(axis);
    if (to != 1 && to != from) g = resample_backward(g, axis, Bins(from, to).averaging(g.dtype()), from);
  }
  return repeat_each(g.to(x.dtype), lengths);
}
const Lowering adaptive_avg_pool2d_backward_op{"_adaptive_avg_pool2d_backward", adaptive_avg_pool_backward<2>,
                                               Strides::like_any_image};
const Lowering adaptive_avg_pool3d_backward_op{"_adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward.grad_input",
                                               adaptive_avg_pool_backward<3>};

// Takes the maximum along one spatial axis after another. `windows` splits an axis in two: outputs, and their members.
std::pair<Value, Value> separable_max(const Value& x, int64_t spatial,
                                      const std::function<Value(const Value&, int64_t axis)>& windows) {
  Values best{x, plane_positions(x.type(), spatial)};
  for (const int64_t axis : range(x.rank() - spatial, x.rank())) {
    best = reduce(first_maximum, {windows(best[0], axis), windows(best[1], axis)}, first_maximum_identities(x.dtype()),
                  {axis + 1});
  }
  return {best[0], best[1].to(DType::s64)};
}

template <int64_t spatial>
std::pair<Value, Value> adaptive_max_pool(const Value& x, const Dims& output_size) {
  const Dims shape = pooled_shape(x.type(), output_size, spatial);
  if (product(shape) == 0) return {zeros({x.dtype(), shape}), zeros({DType::s64, shape})};
  return separable_max(x, spatial, [&](const Value& y, int64_t axis) {
    const int64_t from = y.size(axis);
    const int64_t to = shape[axis];
    return to == 1 || to == from ? reshape(y, y.shape().with(axis, to).inserted(axis + 1, from / to))
                                 : take(y, Bins(from, to).members, axis);
  });
}
const Lowering adaptive_max_pool2d_op{"adaptive_max_pool2d", adaptive_max_pool<2>};
const Lowering adaptive_max_pool3d_op{"adaptive_max_pool3d", adaptive_max_pool<3>};

template <int64_t spatial>
Value indexed_pool_backward(const Value& grad, const Type& x, const Value& indices) {
  check_image(x, spatial);
  return scatter_to_positions(Combiner::add, x, indices, grad, spatial);
}
const Lowering adaptive_max_pool2d_backward_op{"adaptive_max_pool2d_backward", indexed_pool_backward<2>};
const Lowering adaptive_max_pool3d_backward_op{"adaptive_max_pool3d_backward", indexed_pool_backward<3>};

// Where each of `count` windows starts, given one sample in [0, 1) for each plane. The last one ends with the input.
Value fractional_starts(const Value& sample, int64_t room, int64_t count) {
  const Value step = constant(room, sample.dtype()) / std::max<int64_t>(count - 1, 1);
  const Value i = iota(count);
  return where(eq(i, count - 1), room, ((i + sample) * step).to(DType::s32) - (sample * step).to(DType::s32));
}

template <int64_t spatial>
std::pair<Value, Value> fractional_max_pool(const Value& x, const Dims& kernel, const Dims& output_size,
                                            const Value& samples) {
  const Dims shape = pooled_shape(x.type(), output_size, spatial);
  const Dims planes = x.shape().first(x.rank() - spatial);
  const int64_t batch = planes.size() == 2 ? planes[0] : 1;
  check(samples.dtype() == x.dtype(), "Expect _random_samples to have the same dtype as input, but got ", samples);
  check(samples.rank() == 3 && samples.size(0) >= batch && samples.shape().from(1) == Dims{planes.back(), spatial},
        "Expect _random_samples to have sizes ", Dims{batch, planes.back(), spatial}, " but got ", samples.shape());
  const Value own_samples = reshape(slice_axis(samples, 0, 0, batch), planes + Dims{spatial});
  return separable_max(x, spatial, [&](const Value& y, int64_t axis) {
    const int64_t i = axis - std::ssize(planes);
    const int64_t taps = per_axis(kernel, spatial, "kernel_size")[i];
    // In two dimensions the first sample is the width's; in three it is the depth's.
    const int64_t which = spatial == 2 ? 1 - i : i;
    const Value starts =
        fractional_starts(slice_axis(own_samples, -1, which, which + 1), y.size(axis) - taps, shape[axis]);
    const Value members = unsqueeze(unsqueeze(starts, -1) + iota(taps), -1);
    const Dims batch_axes = range(std::ssize(planes));
    const IndexAxes axes{
        range(std::ssize(planes), axis) + range(axis + 2, y.rank() + 1), {axis}, {axis}, batch_axes, batch_axes};
    return gather(y, members, axes, Dims::filled(planes.size(), 1) + y.shape().with(axis, 1).last(spatial));
  });
}
const Lowering fractional_max_pool2d_op{"fractional_max_pool2d", fractional_max_pool<2>};
const Lowering fractional_max_pool3d_op{"fractional_max_pool3d", fractional_max_pool<3>};

template <int64_t spatial>
Value fractional_max_pool_backward(const Value& grad, const Type& x, Ignored, Ignored, const Value& indices) {
  return indexed_pool_backward<spatial>(grad, x, indices);
}
const Lowering fractional_max_pool2d_backward_op{"fractional_max_pool2d_backward", fractional_max_pool_backward<2>};
const Lowering fractional_max_pool3d_backward_op{"fractional_max_pool3d_backward", fractional_max_pool_backward<3>};

template <int64_t spatial>
Value max_unpool(const Value& x, const Value& indices, const Dims& output_size) {
  check_image(x.type(), spatial);
  return scatter_to_positions(Combiner::replace, {x.dtype(), pooled_shape(x.type(), output_size, spatial)}, indices, x,
                              spatial);
}
const Lowering max_unpool2d_op{"max_unpool2d", max_unpool<2>, Strides::like_image};
const Lowering max_unpool3d_op{"max_unpool3d", max_unpool<3>};

}  // namespace
}  // namespace systolic::ops
