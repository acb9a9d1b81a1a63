// A loss's `reduction` argument.
#pragma once

#include "ops/support/lowering.h"

namespace systolic::ops {

// In the order of at::Reduction.
enum class LossReduction : uint8_t { none, mean, sum };

inline LossReduction loss_reduction(int64_t code) {
  check(0 <= code && code <= 2, "reduction is ", code, "; pass 0 (none), 1 (mean) or 2 (sum)");
  return static_cast<LossReduction>(code);
}

inline Value reduce_losses(const Value& losses, int64_t reduction) {
  if (loss_reduction(reduction) == LossReduction::none) return losses;
  const Value total = sum(losses, all_axes(losses));
  return loss_reduction(reduction) == LossReduction::mean ? total / losses.numel() : total;
}

// The gradient of each of `count` losses, given that of their reduction.
inline Value gradient_of_each(const Value& grad, int64_t reduction, int64_t count) {
  return loss_reduction(reduction) == LossReduction::mean ? widen(grad) / count : widen(grad);
}

}  // namespace systolic::ops
