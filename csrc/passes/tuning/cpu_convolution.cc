// The CPU plugin multiplies matrices several times as fast as it convolves, most of all in a convolution's gradients.
// So a convolution becomes one product with the image's patches, in whichever of three forms has the fewest pieces.
//
// Images are held as [feature, spatial..., batch]. Cutting a patch then copies long runs, and no form has to transpose
// the weights.
#include "passes/tuning/rules.h"

namespace systolic::tuning {
namespace {

// Each piece is a slice to compile, and the patches are an array of their own.
constexpr int64_t kMostPieces = 49;
constexpr int64_t kMostPatchElements = int64_t{1} << 26;
// A shallower product is no faster.
constexpr int64_t kLeastWork = 1 << 20;

Dims point_at(int64_t index, const Dims& grid) {
  Dims point = grid;
  for (size_t i = grid.size(); i-- > 0; index /= grid[i]) point[i] = index % grid[i];
  return point;
}

Dims around(const Dims& spatial, int64_t first, int64_t last) { return Dims{first} + spatial + Dims{last}; }

// For each point of `grid`, the `counts` elements that lie `steps` apart from point * spacing on.
// The result is [x's first axis, points, counts..., x's last axis].
Value patches(const Value& x, const Dims& grid, const Dims& spacing, const Dims& counts, const Dims& steps) {
  Values pieces;
  for (int64_t index = 0; index < product(grid); ++index) {
    Dims starts = point_at(index, grid);
    Dims stops = starts;
    for (size_t i = 0; i < grid.size(); ++i) {
      starts[i] *= spacing[i];
      stops[i] = starts[i] + (counts[i] - 1) * steps[i] + 1;
    }
    pieces.push_back(slice(x, around(starts, 0, 0), around(stops, x.size(0), x.size(-1)), around(steps, 1, 1)));
  }
  return stack(pieces, 1);
}

Value as_matrix(const Value& x, int64_t row_axes) {
  return reshape(x, {product(x.shape().first(row_axes)), product(x.shape().from(row_axes))});
}

class Convolver {
 public:
  explicit Convolver(const Value& node) : x_(node.input(0)), kernel_(node.input(1)), dtype_(node.dtype()) {
    const auto [how, precision] = node.as<attributes::Convolve>();
    window_ = how.window;
    axes_ = how.axes;
    is_grouped_ = how.feature_groups * how.batch_groups > 1;
    precision_ = precision;
    const Dims sizes = pick(node.shape(), axes_.output);
    batch_ = sizes[0];
    features_ = sizes[1];
    positions_ = sizes.from(2);
  }

  // Undefined if XLA's own convolution is the better choice.
  Value result() const {
    const int64_t taps = product(window_.sizes);
    const int64_t elements = x_.size(axes_.input[1]) * taps * product(positions_) * batch_;
    if (is_grouped_ || positions_.empty() || elements > kMostPatchElements || elements * features_ < kLeastWork)
      return {};
    const bool is_mirrored = kernel_.op() == Op::reverse && kernel_.node()->attributes == axes_.kernel.from(2);
    if (is_mirrored && product(window_.strides) == 1 && taps <= kMostPieces) return by_spreading();
    if (axes_.input[0] > axes_.input[1] && product(positions_) <= kMostPieces) return by_positions();
    return taps <= kMostPieces ? by_taps() : Value();
  }

 private:
  // With `first` and `last` of its two roles around the spatial axes.
  static Value arranged(const Value& array, const Dims& roles, size_t first, size_t last) {
    return transpose(array, around(roles.from(2), roles[first], roles[last]));
  }

  Value padded(const Value& image) const {
    Dims gaps = window_.input_dilations;
    for (int64_t& gap : gaps) --gap;
    return pad(image, 0, around(window_.pad_before, 0, 0), around(window_.pad_after, 0, 0), around(gaps, 0, 0));
  }

  Value times(const Value& a, int64_t a_axis, const Value& b, int64_t b_axis) const {
    return dot(a.to(dtype_), b.to(dtype_), {{a_axis}, {b_axis}}, precision_);
  }

  // From [feature, spatial..., batch].
  Value finished(const Value& y) const {
    const Dims roles = around(axes_.output.from(2), axes_.output[1], axes_.output[0]);
    return transpose(reshape(y, around(positions_, features_, batch_)), inverse_permutation(roles));
  }

  // A forward pass: one piece for each of the kernel's taps.
  Value by_taps() const {
    const Value columns =
        patches(padded(arranged(x_, axes_.input, 1, 0)), window_.sizes, window_.dilations, positions_, window_.strides);
    return finished(times(as_matrix(transpose(kernel_, axes_.kernel), 1), 1, as_matrix(columns, 2), 0));
  }

  // A kernel's gradient, whose window is as large as an image: one piece for each position of the result.
  Value by_positions() const {
    const Value columns =
        patches(padded(arranged(x_, axes_.input, 0, 1)), positions_, window_.strides, window_.sizes, window_.dilations);
    const Value y = times(as_matrix(arranged(kernel_, axes_.kernel, 0, 1), 1), 1, as_matrix(columns, 2), 1);
    const Dims roles = Dims{axes_.output[1], axes_.output[0]} + axes_.output.from(2);
    return transpose(reshape(y, Dims{features_, batch_} + positions_), inverse_permutation(roles));
  }

  // An image's gradient: each element is multiplied by all taps and the products are added where they land, so no work
  // goes into the gaps that a stride leaves.
  Value by_spreading() const {
    const Value image = arranged(x_, axes_.input, 1, 0);
    const Value weights = transpose(kernel_.input(0), Dims{axes_.kernel[1], axes_.kernel[0]} + axes_.kernel.from(2));
    const int64_t taps = product(window_.sizes);
    const Value products =
        reshape(times(as_matrix(weights, 1), 0, as_matrix(image, 1), 0), Dims{features_, taps} + image.shape().from(1));
    Value total;
    for (int64_t tap = 0; tap < taps; ++tap) {
      Dims before = point_at(tap, window_.sizes);
      Dims after = before;
      Dims gaps = before;
      for (size_t i = 0; i < before.size(); ++i) {
        before[i] = window_.pad_before[i] - (window_.sizes[i] - 1 - before[i]) * window_.dilations[i];
        after[i] = positions_[i] - before[i] - (image.shape()[i + 1] - 1) * window_.input_dilations[i] - 1;
        gaps[i] = window_.input_dilations[i] - 1;
      }
      const Value part =
          pad(slice_at(products, 1, tap), 0, around(before, 0, 0), around(after, 0, 0), around(gaps, 0, 0));
      total = total.defined() ? total + part : part;
    }
    return finished(total);
  }

  Value x_;
  Value kernel_;
  DType dtype_;
  Window window_;
  ConvolutionAxes axes_;
  bool is_grouped_;
  Precision precision_;
  int64_t batch_;
  int64_t features_;
  Dims positions_;
};

}  // namespace

Value convolution_as_product(const Value& node) {
  if (node.op() != Op::convolution) return node;
  const Value product = Convolver(node).result();
  return product.defined() ? product : node;
}

}  // namespace systolic::tuning
