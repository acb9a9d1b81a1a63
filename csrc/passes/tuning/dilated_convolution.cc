#include "passes/tuning/rules.h"

namespace systolic::tuning {

// XLA's simplifier swaps a convolution's operands where the kernel is the larger (SwapConvOperands). It takes an
// unpadded axis whose input dilation is the kernel's size, and whose stride is one less, for a batch in disguise, and
// aborts unless the input has that size too. The gradient of a convolution with two taps and a stride of 2 can be such.
// So that axis is padded for one more position, which is then cut off.
Value dilated_convolution_padded(const Value& node) {
  if (node.op() != Op::convolution) return node;
  auto [how, precision] = node.as<attributes::Convolve>();
  Window& window = how.window;
  bool is_mistaken = false;
  for (size_t i = 0; i < window.sizes.size(); ++i) {
    if (window.input_dilations[i] != window.sizes[i] || window.strides[i] != window.sizes[i] - 1) continue;
    if (window.pad_before[i] != 0 || window.pad_after[i] != 0 || window.dilations[i] != 1) continue;
    window.pad_after[i] = window.strides[i];
    is_mistaken = true;
  }
  if (!is_mistaken) return node;
  const Value longer = convolution(node.input(0), node.input(1), how, precision, node.dtype());
  return slice(longer, Dims::filled(node.rank(), 0), node.shape());
}

}  // namespace systolic::tuning
