#include "estimate/arithmetic.h"

#include <cmath>

#include "ir/attributes.h"

namespace systolic::estimate {
namespace {

int passes_of(Precision precision, DType dtype) {
  if (byte_width(dtype) < 4 || precision == Precision::standard) return 1;
  return precision == Precision::high ? 3 : 6;
}

// Along one axis, the pairs of an output and a place in the window that fall on neither padding nor a hole.
int64_t taps(const Window& window, size_t axis, int64_t inputs, int64_t places, int64_t outputs) {
  const int64_t spread = window.input_dilations[axis];
  int64_t count = 0;
  for (int64_t place = 0; place < places; ++place) {
    int64_t at = place * window.dilations[axis] - window.pad_before[axis];
    for (int64_t output = 0; output < outputs; ++output, at += window.strides[axis])
      count += at >= 0 && at < inputs * spread && at % spread == 0 ? 1 : 0;
  }
  return count;
}

Product convolution_of(const Type& image, const Type& kernel, const Type& output, const attributes::Convolve& all) {
  const Convolution& how = all.how;
  const Dims images = pick(image.shape, how.axes.input);
  const Dims kernels = pick(kernel.shape, how.axes.kernel);
  const Dims outputs = pick(output.shape, how.axes.output);
  // Each place of the window is a product over the features. Where those are few, XLA takes the places with them.
  // On a mesh a device may have only some of the groups, so the sizes say how many there are.
  const int64_t groups = (images[1] / kernels[1]) * (images[0] / outputs[0]);
  Product product{static_cast<double>(groups), outputs[0], kernels[1], outputs[1] / groups,
                  passes_of(all.precision, image.dtype)};
  for (size_t i = 2; i < outputs.size(); ++i) {
    product.rows *= outputs[i];
    product.depth *= kernels[i];
    product.batch *= static_cast<double>(taps(how.window, i - 2, images[i], kernels[i], outputs[i])) /
                     static_cast<double>(outputs[i] * kernels[i]);
  }
  return product;
}

}  // namespace

Product product_of(const Dataflow& flow, const Step& step) {
  const Type& a = flow.steps[step.operands[0]].type;
  const Type& b = flow.steps[step.operands[1]].type;
  if (step.op == Op::convolution) return convolution_of(a, b, step.type, step.node.as<attributes::Convolve>());
  const auto [axes, precision] = step.node.as<attributes::Dot>();
  const auto size = [](const Type& type, const Dims& some) { return product(pick(type.shape, some)); };
  return {static_cast<double>(size(a, axes.a_batch)), size(a, other_axes(a.rank(), axes.a_batch + axes.a_contracting)),
          size(a, axes.a_contracting), size(b, other_axes(b.rank(), axes.b_batch + axes.b_contracting)),
          passes_of(precision, a.dtype)};
}

double other_flops(const Dataflow& flow, const Step& step) {
  const auto operand = [&](size_t i) { return static_cast<double>(flow.steps[step.operands[i]].type.numel()); };
  const auto results = static_cast<double>(step.type.numel());
  if (is_elementwise(step.op)) return results;
  switch (step.op) {
    case Op::reduce:
    case Op::reduce_many:
    case Op::reduce_window:
    case Op::reduce_window_many:
    case Op::select_and_scatter:
    case Op::top_k: return operand(0);
    case Op::scatter: return operand(2);
    case Op::sort:
    case Op::fft: return operand(0) * std::log2(operand(0) + 1);
    case Op::cholesky:
    case Op::triangular_solve: return results * static_cast<double>(flow.steps[step.operands[0]].type.shape.back());
    default: return 0;
  }
}

}  // namespace systolic::estimate
