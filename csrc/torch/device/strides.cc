#include "torch/device/strides.h"

#include "torch/device/tensors.h"

namespace systolic::glue {
namespace {

using Inputs = std::span<const at::TensorBase* const>;

// The input's stride along an axis of the result, or 0 where it is broadcast.
int64_t stride_along(const at::TensorBase& input, const Dims& shape, int64_t axis) {
  const int64_t own = axis - (std::ssize(shape) - input.dim());
  return own < 0 || input.sizes()[own] != shape[axis] ? 0 : input.strides()[own];
}

// Positive if axis `a` belongs outside axis `b`, negative if inside, 0 if no input says. The first that knows decides.
int compare_axes(const Dims& shape, Inputs inputs, int64_t a, int64_t b) {
  for (const at::TensorBase* input : inputs) {
    const int64_t stride_a = stride_along(*input, shape, a);
    const int64_t stride_b = stride_along(*input, shape, b);
    if (stride_a == 0 || stride_b == 0) continue;
    if (stride_a != stride_b) return stride_a > stride_b ? 1 : -1;
    if (shape[a] > shape[b]) return 1;
  }
  return 0;
}

bool is_channels_last(const at::TensorBase* input) {
  return input->suggest_memory_format() != c10::MemoryFormat::Contiguous;
}

}  // namespace

// An insertion sort from the innermost axis, which passes over axes that nothing places.
Dims elementwise_order(const Dims& shape, Inputs inputs) {
  Dims inner_first = range(std::ssize(shape));
  std::ranges::reverse(inner_first);
  for (size_t i = 1; i < inner_first.size(); ++i) {
    size_t moving = i;
    for (size_t other = i; other-- > 0;) {
      const int comparison = compare_axes(shape, inputs, inner_first[other], inner_first[moving]);
      if (comparison < 0) break;
      if (comparison > 0) std::swap(inner_first[other], inner_first[std::exchange(moving, other)]);
    }
  }
  std::ranges::reverse(inner_first);
  return inner_first;
}

Dims strides_in_order(const Dims& shape, const Dims& order) {
  check(order.size() == shape.size(), "the order ", order, " does not suit the sizes ", shape);
  return pick(contiguous_strides(pick(shape, order)), inverse_permutation(order));
}

Dims result_strides(ops::Strides rule, const Dims& shape, Inputs inputs) {
  const int64_t rank = std::ssize(shape);
  if (rule == ops::Strides::contiguous || rank < 2) return contiguous_strides(shape);
  if (rule == ops::Strides::elementwise) {
    const bool is_plain =
        std::ranges::all_of(inputs, [](const at::TensorBase* input) { return input->is_contiguous(); });
    return is_plain ? contiguous_strides(shape) : strides_in_order(shape, elementwise_order(shape, inputs));
  }
  const Inputs images = rule == ops::Strides::like_image ? inputs.first(std::min<size_t>(inputs.size(), 1)) : inputs;
  const bool channels_last = std::ranges::any_of(
      images, [&](const at::TensorBase* input) { return input->dim() == rank && is_channels_last(input); });
  return channels_last ? strides_in_order(shape, Dims{0} + range(2, rank) + Dims{1}) : contiguous_strides(shape);
}

}  // namespace systolic::glue
