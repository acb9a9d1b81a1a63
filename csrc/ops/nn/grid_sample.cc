// F.grid_sample in two and three dimensions. Each point is a weighted sum of the pixels around it, and one gather
// fetches all of those with all their channels.
#include "ops/nn/resampling.h"

namespace systolic::ops {
namespace {

// In the order of PyTorch's codes.
enum class Filter : uint8_t { linear, nearest, cubic };
enum class Outside : uint8_t { zeros, border, reflection };

// A position along one axis in pixels, and its derivative in the grid's coordinate.
struct Position {
  Value at;
  Value slope;
};

// The pixels that each point uses along one axis, as [batch, points, taps].
struct AxisTaps {
  Value pixels;
  Value weights;
  // The weights' derivatives in the grid's coordinate.
  Value slopes;
};

struct Sampling {
  Filter mode;
  Outside outside;
  bool align_corners;

  // The distance in pixels between the grid's -1 and 1.
  double span(int64_t size) const { return static_cast<double>(align_corners ? size - 1 : size); }

  Position moved_inside(Position p, int64_t size) const {
    if (outside == Outside::zeros) return p;
    if (outside == Outside::reflection && size > 1) {
      const double edge = align_corners ? 0 : -0.5;
      const Value phase = abs(p.at - edge) % (2 * span(size));
      const Value returning = phase >= span(size);
      p = {where(returning, 2 * span(size) - phase, phase) + edge, where(returning ^ (p.at < edge), -p.slope, p.slope)};
    }
    // Written so that NaN goes to 0.
    return {where(p.at > 0, minimum(p.at, size - 1), 0), where((p.at > 0) & (p.at < size - 1), p.slope, 0)};
  }

  AxisTaps taps(const Value& coordinate, int64_t size) const {
    Position p{(coordinate + 1) * (span(size) / 2), full_like(coordinate, span(size) / 2)};
    if (!align_corners) p.at = p.at - 0.5;
    if (mode == Filter::cubic) {
      const Value offsets = iota(4, coordinate.dtype()) - 1;
      const Value distance = abs(p.at - floor(p.at) - offsets);
      const double a = kCubicSharpness;
      const Value is_inner = eq(offsets, 0) | eq(offsets, 1);
      const Value falloff = where(is_inner, (3 * (a + 2) * distance - 2 * (a + 3)) * distance,
                                  (3 * a * distance - 10 * a) * distance + 8 * a);
      return {moved_inside({floor(p.at) + offsets, p.slope}, size).at, cubic_weight(distance, a),
              where(offsets > 0, -falloff, falloff) * p.slope};
    }
    p = moved_inside(p, size);
    if (mode == Filter::nearest) return {round_even(p.at), full_like(p.at, 1), zeros_like(p.at)};
    const Value fraction = p.at - floor(p.at);
    return {floor(p.at) + iota(2), concatenate({1 - fraction, fraction}, 2), concatenate({-p.slope, p.slope}, 2)};
  }
};

// The taps of all axes combined. Arrays are [batch, points, taps], with the channels last where they have any.
class Stencil {
 public:
  Stencil(const Value& x, const Value& grid, int64_t mode, int64_t outside, bool align_corners) {
    const int64_t spatial = x.rank() - 2;
    check_arguments(x, grid, mode, outside);
    const Sampling sampling{static_cast<Filter>(mode), static_cast<Outside>(outside), align_corners};
    const Value points = widen(reshape(grid, {grid.size(0), product(grid.shape().from(1).first(spatial)), spatial}));
    // The grid lists the last axis first.
    for (int64_t i = 0; i < spatial; ++i) {
      const int64_t size = x.size(-1 - i);
      const AxisTaps& axis = axes_.emplace_back(sampling.taps(slice_axis(points, 2, i, i + 1), size));
      const Value inside = (axis.pixels >= 0) & (axis.pixels < size);
      const Value offset = where(inside, axis.pixels, 0).to(DType::s32) * product(x.shape().last(i));
      inside_ = i == 0 ? inside : outer(bit_and, inside_, inside);
      pixels_ = i == 0 ? offset : outer(add, pixels_, offset);
    }
  }

  // The product of every axis's weights, or its derivative in one coordinate.
  Value weights(std::optional<size_t> differentiated = {}) const {
    Value result;
    for (size_t i = 0; i < axes_.size(); ++i) {
      const Value& own = i == differentiated ? axes_[i].slopes : axes_[i].weights;
      result = i == 0 ? own : outer(mul, result, own);
    }
    return result;
  }

  // `image` is [batch, pixels, channels].
  Value read(const Value& image) const {
    return masked(gather(image, unsqueeze(pixels_, 3), rows(), {1, 1, image.size(2)}));
  }
  Value add_to(const Value& image, const Value& updates) const {
    return scatter(Combiner::add, image, unsqueeze(pixels_, 3), masked(updates), rows());
  }

 private:
  static void check_arguments(const Value& x, const Value& grid, int64_t mode, int64_t outside) {
    check((x.rank() == 4 || x.rank() == 5) && grid.rank() == x.rank(),
          "expected 4D or 5D input and grid with same number of ", "dimensions, but got input with sizes ", x.shape(),
          " and grid with sizes ", grid.shape());
    check(x.size(0) == grid.size(0), "expected grid and input to have same batch size, but got input with sizes ",
          x.shape(), " and grid with sizes ", grid.shape());
    check(grid.size(-1) == x.rank() - 2, "expected grid to have size ", x.rank() - 2,
          " in last dimension, but got grid with sizes ", grid.shape());
    check(product(x.shape().from(2)) > 0, "expected input to have non-empty spatial dimensions, but input has sizes ",
          x.shape());
    check(0 <= mode && mode <= 2 && 0 <= outside && outside <= 2,
          "the interpolation and padding modes must be 0, 1 or 2 but are ", mode, " and ", outside);
    check(x.rank() == 4 || static_cast<Filter>(mode) != Filter::cubic, "bicubic interpolation only supports 4D input");
    check_dtype(is_floating(x.dtype()), x.dtype());
    check(x.dtype() == grid.dtype(), "expected a grid of ", x.dtype(), " but got ", grid.dtype(),
          "; convert it with .to()");
  }

  static Value outer(Value (*combine)(const Operand&, const Operand&), const Value& a, const Value& b) {
    return flatten_last(combine(unsqueeze(a, 2), unsqueeze(b, 3)), 2);
  }
  static IndexAxes rows() { return {{3}, {1}, {1}, {0}, {0}}; }
  Value masked(const Value& x) const { return where(unsqueeze(inside_, 3), x, 0); }

  std::vector<AxisTaps> axes_;
  Value pixels_;
  Value inside_;
};

Value to_rows(const Value& image) { return swap_axes(flatten_last(widen(image), image.rank() - 2), 1, 2); }
Value from_rows(const Value& rows, const Type& image) {
  return reshape(swap_axes(rows, 1, 2), image.shape).to(image.dtype);
}

Type sampled_type(const Value& x, const Value& grid) {
  return {x.dtype(), x.shape().first(2) + grid.shape().from(1).first(x.rank() - 2)};
}

Value grid_sample(const Value& x, const Value& grid, int64_t mode, int64_t outside, bool align_corners) {
  const Stencil stencil(x, grid, mode, outside, align_corners);
  return from_rows(sum(stencil.read(to_rows(x)) * unsqueeze(stencil.weights(), 3), {2}), sampled_type(x, grid));
}
const Lowering grid_sample_op{"grid_sampler_2d grid_sampler_3d _grid_sampler_2d_cpu_fallback", grid_sample};

std::pair<Value, Value> grid_sample_backward(const Value& grad, const Value& x, const Value& grid, int64_t mode,
                                             int64_t outside, bool align_corners, const Dims& wanted) {
  const Stencil stencil(x, grid, mode, outside, align_corners);
  check_gradient(grad, sampled_type(x, grid));
  const Value image = to_rows(x);
  const Value g = unsqueeze(to_rows(grad), 2);
  const Value of_weights = sum(stencil.read(image) * g, {3});
  Values of_coordinates;
  for (int64_t i = 0; i < grid.size(-1); ++i) of_coordinates.push_back(sum(of_weights * stencil.weights(i), {2}));
  const Value of_image = stencil.add_to(zeros_like(image), g * unsqueeze(stencil.weights(), 3));
  return {wanted[0] ? from_rows(of_image, x.type()) : Value(),
          reshape(stack(of_coordinates, 2), grid.shape()).to(grid.dtype())};
}
const Lowering grid_sample_backward_op{"grid_sampler_2d_backward grid_sampler_3d_backward", grid_sample_backward};

const Lowering grid_sample_fallback_backward_op{
    "_grid_sampler_2d_cpu_fallback_backward",
    [](const Value& grad, const Value& x, const Value& grid, int64_t mode, int64_t outside, bool align_corners) {
      return grid_sample_backward(grad, x, grid, mode, outside, align_corners, {1, 1});
    }};

}  // namespace
}  // namespace systolic::ops
