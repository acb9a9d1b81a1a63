// A convolution is bilinear in its image and its kernel, so it has two transposes. These three maps give the forward
// and backward passes of both the ordinary and the transposed convolution.
#include "ops/linalg/matmul.h"
#include "ops/nn/patches.h"

namespace systolic::ops {
namespace {

struct Geometry {
  Dims stride;
  Dims padding;
  Dims dilation;
  int64_t groups;

  // How many elements a kernel of `taps` spans.
  int64_t reach(size_t axis, int64_t taps) const { return (taps - 1) * dilation[axis] + 1; }
};

Dims features_first(int64_t rank) { return Dims{1, 0} + range(2, rank); }

// The TPU compiler refuses a 64-bit convolution, so integers go through a matrix product. They have no gradients, and
// so only the kernel's axes can be out of order.
Value convolve_integers(const Value& x, const Value& given_kernel, const Convolution& how) {
  const Value kernel = how.axes.kernel.empty() ? given_kernel : transpose(given_kernel, how.axes.kernel);
  Window window = how.window;
  window.sizes = kernel.shape().from(2);
  window = window.complete();
  const Dims sizes = window.positions(x.shape().from(2));
  const Dims groups{x.size(0), how.feature_groups};
  const int64_t depth = product(kernel.shape().from(1));
  const Value filters = reshape(kernel, {groups[1], kernel.size(0) / groups[1], depth});
  const Value y = matmul(broadcast_to(filters, groups + filters.shape().from(1)),
                         reshape(patches(x, window), groups + Dims{depth, product(sizes)}));
  return reshape(y, Dims{x.size(0), kernel.size(0)} + sizes);
}

// Narrow floats are summed, and returned, in float32.
Value convolve(const Value& x, const Value& kernel, const Convolution& how) {
  if (is_integer(x.dtype())) return convolve_integers(x, kernel, how);
  return convolution(x, kernel, how, matmul_precision(), compute_type(x.dtype()));
}

Value apply_kernel(const Value& x, const Value& kernel, const Geometry& g) {
  return convolve(x, kernel, {.window = {{}, g.stride, g.padding, g.padding, g.dilation}, .feature_groups = g.groups});
}

// The transpose in the image: spreads `y` back over an image of spatial `sizes`.
Value spread_through_kernel(const Value& y, const Value& kernel, const Geometry& g, const Dims& sizes) {
  const Dims taps = kernel.shape().from(2);
  Window window{.sizes = {}, .dilations = g.dilation, .input_dilations = g.stride};
  for (size_t i = 0; i < taps.size(); ++i) {
    window.pad_before.push_back(g.reach(i, taps[i]) - 1 - g.padding[i]);
    window.pad_after.push_back(sizes[i] + g.padding[i] - 1 - (y.shape()[2 + i] - 1) * g.stride[i]);
  }
  Value flipped = reverse(kernel, range(2, kernel.rank()));
  if (g.groups > 1) {
    const int64_t outputs = kernel.size(0) / g.groups;
    flipped = swap_axes(reshape(flipped, Dims{g.groups, outputs} + kernel.shape().from(1)), 0, 1);
    flipped = reshape(flipped, Dims{outputs, g.groups * kernel.size(1)} + taps);
  }
  return convolve(y, flipped, {window, {.kernel = features_first(y.rank())}, g.groups});
}

// The transpose in the kernel: correlates the image with `y`, summing over the batch.
Value correlate(const Value& x, const Value& y, const Geometry& g, const Dims& taps) {
  Window window{.sizes = {}, .strides = g.dilation, .pad_before = g.padding, .dilations = g.stride};
  for (size_t i = 0; i < taps.size(); ++i) {
    const int64_t covered = (y.shape()[2 + i] - 1) * g.stride[i] + g.reach(i, taps[i]);
    window.pad_after.push_back(covered - x.shape()[2 + i] - g.padding[i]);
  }
  const Dims swapped = features_first(x.rank());
  return convolve(x, y, {.window = window, .axes = {swapped, swapped, swapped}, .batch_groups = g.groups});
}

Geometry checked_geometry(const Value& weight, const Dims& stride, const Dims& padding, const Dims& dilation,
                          int64_t groups) {
  const int64_t spatial = weight.rank() - 2;
  check(spatial >= 1, "weight should have at least three dimensions, but has sizes ", weight.shape());
  check(groups > 0, "non-positive groups is not supported, but groups is ", groups);
  Geometry g{per_axis(stride, spatial, "stride"), per_axis(padding, spatial, "padding"),
             per_axis(dilation, spatial, "dilation"), groups};
  check(std::ranges::min(g.padding) >= 0, "negative padding is not supported, but padding is ", padding);
  check(std::ranges::min(g.stride) > 0, "non-positive stride is not supported, but stride is ", stride);
  check(std::ranges::min(g.dilation) > 0, "dilation should be greater than zero, but is ", dilation);
  return g;
}

Dims output_sizes(const Dims& image, const Dims& taps, const Geometry& g) {
  Dims padded;
  Dims reach;
  for (size_t i = 0; i < taps.size(); ++i) {
    padded.push_back(image[i] + 2 * g.padding[i]);
    reach.push_back(g.reach(i, taps[i]));
  }
  Dims sizes = Window{.sizes = reach, .strides = g.stride}.complete().positions(padded);
  check(!sizes.contains(0), "Calculated padded input size per channel: ", padded, ". Kernel size: ", reach,
        ". Kernel size can't be greater than actual input size");
  return sizes;
}

Dims transposed_output_sizes(const Dims& image, const Dims& taps, const Geometry& g, const Dims& output_padding) {
  const Dims extra = per_axis(output_padding, std::ssize(taps), "output_padding");
  Dims sizes;
  for (size_t i = 0; i < taps.size(); ++i) {
    check(extra[i] >= 0, "negative output_padding is not supported, but output_padding is ", extra);
    check(extra[i] < std::max(g.stride[i], g.dilation[i]),
          "output padding must be smaller than either stride or dilation, but is ", extra);
    sizes.push_back((image[i] - 1) * g.stride[i] - 2 * g.padding[i] + g.reach(i, taps[i]) + extra[i]);
  }
  check(std::ranges::min(sizes) > 0, "Given input size per channel: ", image,
        ". Calculated output size per channel: ", sizes, ". Output size is too small");
  return sizes;
}

Type checked_result(const Value& x, const Value& weight, const Geometry& g, bool transposed,
                    const Dims& output_padding) {
  check(x.rank() == weight.rank(), "Expected ", weight.rank(), "-dimensional input for ", weight.rank(),
        "-dimensional weight ", weight.shape(), ", but got ", x.rank(), "-dimensional input of size ", x.shape(),
        " instead");
  check(weight.size(0) >= g.groups, "Given groups=", g.groups, ", expected weight to be at least ", g.groups,
        " at dimension 0, but got weight of size ", weight.shape(), " instead");
  check(weight.size(0) % g.groups == 0, "Given groups=", g.groups, ", expected weight to be divisible by ", g.groups,
        " at dimension 0, but got weight of size ", weight.shape(), " instead");
  const int64_t channels = transposed ? weight.size(0) : weight.size(1) * g.groups;
  check(x.size(1) == channels, "Given groups=", g.groups, ", weight of size ", weight.shape(), ", expected input",
        x.shape(), " to have ", channels, " channels, but got ", x.size(1), " channels instead");
  check(x.dtype() == weight.dtype(), "Input type (", x.dtype(), ") and weight type (", weight.dtype(),
        ") should be the same; convert one of them with .to()");
  check_dtype(is_floating(x.dtype()) || is_integer(x.dtype()), x.dtype());
  const Dims image = x.shape().from(2);
  const Dims taps = weight.shape().from(2);
  check(!taps.contains(0), "kernel size should be greater than zero, but got ", taps);
  check(!image.contains(0) || x.size(0) == 0 || channels == 0,
        "Only zero batch or zero channel inputs are supported, but got input shape: ", x.shape());
  const int64_t features = transposed ? weight.size(1) * g.groups : weight.size(0);
  return {x.dtype(),
          Dims{x.size(0), channels == 0 ? 0 : features} +
              (transposed ? transposed_output_sizes(image, taps, g, output_padding) : output_sizes(image, taps, g))};
}

Value convolution_forward(const Value& x, const Value& weight, const std::optional<Value>& bias, const Dims& stride,
                          const Dims& padding, const Dims& dilation, bool transposed, const Dims& output_padding,
                          int64_t groups) {
  const Geometry g = checked_geometry(weight, stride, padding, dilation, groups);
  const Type result = checked_result(x, weight, g, transposed, output_padding);
  if (x.numel() == 0) return zeros(result);
  const Value y = transposed ? spread_through_kernel(x, weight, g, result.shape.from(2)) : apply_kernel(x, weight, g);
  if (!bias) return y.to(x.dtype());
  check(bias->shape() == Dims{y.size(1)}, "Given weight of size ", weight.shape(),
        ", expected bias to be 1-dimensional with ", y.size(1), " elements, but got bias of size ", bias->shape(),
        " instead");
  check(bias->dtype() == x.dtype(), "Input type (", x.dtype(), ") and bias type (", bias->dtype(),
        ") should be the same; convert one of them with .to()");
  return (y + align_at(*bias, 1, y.rank())).to(x.dtype());
}
const Lowering convolution_op{"convolution _convolution", convolution_forward, Strides::like_any_image};

std::array<Value, 3> convolution_backward(const Value& grad, const Value& x, const Value& weight, Ignored,
                                          const Dims& stride, const Dims& padding, const Dims& dilation,
                                          bool transposed, const Dims& output_padding, int64_t groups,
                                          const Dims& wanted) {
  const Geometry g = checked_geometry(weight, stride, padding, dilation, groups);
  check_gradient(grad, checked_result(x, weight, g, transposed, output_padding));
  const auto of_image = [&] {
    if (x.numel() == 0) return x;
    return transposed ? slice(apply_kernel(grad, weight, g), Dims::filled(x.rank(), 0), x.shape())
                      : spread_through_kernel(grad, weight, g, x.shape().from(2));
  };
  const auto of_kernel = [&] {
    if (x.numel() == 0) return zeros_like(weight);
    return correlate(transposed ? grad : x, transposed ? x : grad, g, weight.shape().from(2));
  };
  return {wanted[0] ? of_image().to(x.dtype()) : Value(), wanted[1] ? of_kernel().to(x.dtype()) : Value(),
          wanted[2] ? sum(widen(grad), other_axes(grad.rank(), {1})).to(x.dtype()) : Value()};
}
const Lowering convolution_backward_op{"convolution_backward", convolution_backward, Strides::like_any_image};

}  // namespace
}  // namespace systolic::ops
