// Max and average pools over a sliding window.
#include <numeric>

#include "ops/nn/maxima.h"

namespace systolic::ops {
namespace {

struct PoolArguments {
  Dims kernel;
  Dims stride;
  Dims padding;
  Dims dilation;
  bool ceil_mode;
};

// A window over all of x's axes. With ceil_mode it has more padding after than before, for the last, partial position.
Window pool_window(const Type& x, int64_t spatial, const PoolArguments& given) {
  check_image(x, spatial);
  const Dims ones = Dims::filled(x.rank() - spatial, 1);
  const Dims padding = Dims::filled(ones.size(), 0) + per_axis(given.padding, spatial, "padding");
  Window w = Window{ones + per_axis(given.kernel, spatial, "kernel_size"),
                    ones + per_axis(given.stride.empty() ? given.kernel : given.stride, spatial, "stride"), padding,
                    padding, ones + per_axis(given.dilation, spatial, "dilation")}
                 .complete();
  for (size_t i = ones.size(); i < x.shape.size(); ++i) {
    check(padding[i] >= 0, "pad must be non-negative, but got pad: ", padding[i]);
    check(padding[i] <= w.sizes[i] / 2, "pad should be at most half of effective kernel size, but got pad=", padding[i],
          ", kernel_size=", w.sizes[i], " and dilation=", w.dilations[i]);
    const int64_t room = x.shape[i] + 2 * padding[i] - (w.sizes[i] - 1) * w.dilations[i] - 1;
    const int64_t last_start = ceil_div(room, w.strides[i]) * w.strides[i];
    if (given.ceil_mode && room > -w.strides[i] && last_start < x.shape[i] + padding[i]) {
      w.pad_after[i] += last_start - room;
    }
  }
  const Dims sizes = w.positions(x.shape).last(spatial);
  check(!sizes.contains(0), "Given input size: ", x.shape, ". Calculated output size: ", sizes,
        ". Output size is too small");
  return w;
}

template <int64_t spatial>
std::pair<Value, Value> max_pool(const Value& x, const Dims& kernel, const Dims& stride, const Dims& padding,
                                 const Dims& dilation, bool ceil_mode) {
  const Window window = pool_window(x.type(), spatial, {kernel, stride, padding, dilation, ceil_mode});
  check_dtype(is_floating(x.dtype()) || is_integer(x.dtype()), x.dtype());
  // Two reductions, so that the dearer one is dropped when nothing reads the indices.
  const Values located = reduce_window(first_maximum, {x, plane_positions(x.type(), spatial)},
                                       first_maximum_identities(x.dtype()), window);
  return {reduce_window(Combiner::max, x, window), located[1].to(DType::s64)};
}
const Lowering max_pool2d_op{"max_pool2d_with_indices", max_pool<2>};
const Lowering max_pool3d_op{"max_pool3d_with_indices", max_pool<3>, Strides::like_image};

template <int64_t spatial>
Value max_pool_backward(const Value& grad, const Value& x, const Dims& kernel, const Dims& stride, const Dims& padding,
                        const Dims& dilation, bool ceil_mode, const Value& indices) {
  const Window window = pool_window(x.type(), spatial, {kernel, stride, padding, dilation, ceil_mode});
  check_gradient(grad, {x.dtype(), window.positions(x.shape())});
  if (product(window.dilations) > 1) return scatter_to_positions(Combiner::add, x.type(), indices, grad, spatial);
  // Finding the maxima again is far cheaper than keeping their indices and scattering to them.
  return scatter_to_window_maxima(x, grad, window);
}
const Lowering max_pool2d_backward_op{"max_pool2d_with_indices_backward", max_pool_backward<2>};
const Lowering max_pool3d_backward_op{"max_pool3d_with_indices_backward", max_pool_backward<3>,
                                      Strides::like_any_image};

// What each window's sum is divided by. The padding that ceil_mode adds never counts.
Value divisors(const Dims& image, const Window& w, bool count_padding, std::optional<int64_t> fixed) {
  if (fixed) {
    check(*fixed != 0, "divisor must be not zero");
    return constant(*fixed, DType::s64);
  }
  const Dims positions = w.positions(image);
  int64_t whole = 1;
  Values partial;
  for (int64_t i = 0; i < std::ssize(image); ++i) {
    const int64_t margin = count_padding ? w.pad_before[i] : 0;
    if (w.pad_before[i] == margin && w.pad_after[i] == margin) {
      whole *= w.sizes[i];
      continue;
    }
    const Value start = iota(positions[i]) * w.strides[i] - w.pad_before[i];
    const Value count = minimum(start + w.sizes[i], image[i] + margin) - maximum(start, -margin);
    partial.push_back(align_at(count, i, std::ssize(image)));
  }
  return std::accumulate(partial.begin(), partial.end(), constant(whole, DType::s32), mul);
}

template <int64_t spatial>
Value avg_pool(const Value& x, const Dims& kernel, const Dims& stride, const Dims& padding, bool ceil_mode,
               bool count_padding, std::optional<int64_t> divisor) {
  const Window window = pool_window(x.type(), spatial, {kernel, stride, padding, {1}, ceil_mode});
  check_dtype(is_floating(x.dtype()) || x.dtype() == DType::s64, x.dtype());
  const Value sums = reduce_window(Combiner::add, widen(x), window);
  return (sums / divisors(x.shape(), window, count_padding, divisor)).to(x.dtype());
}
const Lowering avg_pool2d_op{"avg_pool2d", avg_pool<2>};
const Lowering avg_pool3d_op{"avg_pool3d", avg_pool<3>};

template <int64_t spatial>
Value avg_pool_backward(const Value& grad, const Type& x, const Dims& kernel, const Dims& stride, const Dims& padding,
                        bool ceil_mode, bool count_padding, std::optional<int64_t> divisor) {
  const Window window = pool_window(x, spatial, {kernel, stride, padding, {1}, ceil_mode});
  check_gradient(grad, {x.dtype, window.positions(x.shape)});
  if (grad.numel() == 0) return zeros(x);
  Dims before;
  Dims after;
  Dims between;
  for (int64_t i = 0; i < x.rank(); ++i) {
    before.push_back(window.sizes[i] - 1 - window.pad_before[i]);
    after.push_back(x.shape[i] + window.pad_before[i] - 1 - (grad.size(i) - 1) * window.strides[i]);
    between.push_back(window.strides[i] - 1);
  }
  const Value shares = widen(grad) / divisors(x.shape, window, count_padding, divisor);
  return reduce_window(Combiner::add, pad(shares, 0, before, after, between), {window.sizes}).to(x.dtype);
}
const Lowering avg_pool2d_backward_op{"avg_pool2d_backward", avg_pool_backward<2>};
const Lowering avg_pool3d_backward_op{"avg_pool3d_backward", avg_pool_backward<3>};

}  // namespace
}  // namespace systolic::ops
