// F.unfold and F.fold. They go axis by axis, so a kernel of m x n taps costs m + n slices.
#include "ops/nn/patches.h"

namespace systolic::ops {

Value patches(const Value& x, const Window& window) {
  const int64_t spatial = std::ssize(window.sizes);
  const int64_t leading = x.rank() - spatial;
  const Dims positions = window.positions(x.shape().last(spatial));
  Value y = x;
  for (int64_t i = 0; i < spatial; ++i) {
    const int64_t axis = i - spatial;
    y = pad_axis(y, 0, axis, window.pad_before[i], window.pad_after[i], window.input_dilations[i] - 1);
    Values taps;
    for (int64_t tap = 0; tap < window.sizes[i]; ++tap) {
      const int64_t start = tap * window.dilations[i];
      taps.push_back(slice_axis(y, axis, start, start + (positions[i] - 1) * window.strides[i] + 1, window.strides[i]));
    }
    y = stack(taps, leading + i);
  }
  return y;
}

namespace {

// The transpose of patches(), onto an image of spatial `sizes`.
Value add_patches(const Value& x, const Window& window, const Dims& sizes) {
  const int64_t spatial = std::ssize(sizes);
  const int64_t first_tap = x.rank() - 2 * spatial;
  Value y = x;
  for (int64_t i = 0; i < spatial; ++i) {
    const int64_t axis = i - spatial;
    const int64_t spread = (y.size(axis) - 1) * window.strides[i] + 1;
    Value total;
    for (int64_t tap = 0; tap < window.sizes[i]; ++tap) {
      const int64_t before = tap * window.dilations[i];
      const Value placed = pad_axis(slice_at(y, first_tap, tap), 0, axis, before,
                                    sizes[i] + 2 * window.pad_before[i] - before - spread, window.strides[i] - 1);
      total = tap == 0 ? placed : total + placed;
    }
    y = slice_axis(total, axis, window.pad_before[i], window.pad_before[i] + sizes[i]);
  }
  return y;
}

Window checked_window(const Dims& image, const Dims& kernel, const Dims& dilation, const Dims& padding,
                      const Dims& stride) {
  const Dims margin = per_axis(padding, 2, "padding");
  check(std::ranges::min(margin) >= 0, "padding should be non-negative, but got ", padding);
  Window window = Window{per_axis(kernel, 2, "kernel_size"), per_axis(stride, 2, "stride"), margin, margin,
                         per_axis(dilation, 2, "dilation")}
                      .complete();
  check(!window.positions(image).contains(0), "Given spatial size ", image, ", kernel_size=", kernel,
        ", dilation=", dilation, ", padding=", padding, ", calculated shape of the array of sliding blocks as ",
        window.positions(image), ", but its components must be at least one");
  return window;
}

Value im2col(const Value& x, const Dims& kernel, const Dims& dilation, const Dims& padding, const Dims& stride) {
  check_image(x.type(), 2);
  check_dtype(!is_integer(x.dtype()), x.dtype());
  const Value y = flatten_last(patches(x, checked_window(x.shape().last(2), kernel, dilation, padding, stride)), 2);
  return reshape(y, x.shape().first(x.rank() - 3) + Dims{product(y.shape().last(4).first(3)), y.size(-1)});
}
const Lowering im2col_op{"im2col", im2col};

Value col2im(const Value& x, const Dims& output_size, const Dims& kernel, const Dims& dilation, const Dims& padding,
             const Dims& stride) {
  check_image(x.type(), 1);
  check_dtype(!is_integer(x.dtype()), x.dtype());
  const Dims sizes = per_axis(output_size, 2, "output_size");
  const Window window = checked_window(sizes, kernel, dilation, padding, stride);
  const Dims positions = window.positions(sizes);
  check(x.size(-2) % product(window.sizes) == 0,
        "Expected size of input's dimension 1 to be divisible by the product of ",
        "kernel_size, but got input.size(1)=", x.size(-2), " and kernel_size=", kernel);
  check(x.size(-1) == product(positions), "Given output_size=", sizes,
        ", expected size of input's dimension 2 to match the ", "calculated number of sliding blocks ", positions,
        ", but got input.size(2)=", x.size(-1));
  const Dims split =
      x.shape().first(x.rank() - 2) + Dims{x.size(-2) / product(window.sizes)} + window.sizes + positions;
  return add_patches(widen(reshape(x, split)), window, sizes).to(x.dtype());
}
const Lowering col2im_op{"col2im", col2im};

}  // namespace
}  // namespace systolic::ops
