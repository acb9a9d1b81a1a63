#include "passes/tuning/rules.h"

namespace systolic::tuning {

// The CPU plugin takes sines for cheap and fuses them into every user, though each is a call to libm. A rotary
// embedding's small table would be computed again for every head of every layer. It never repeats a
// remainder, and this one changes no value.
Value sine_computed_once(const Value& node) {
  constexpr int64_t kLargestTable = 1 << 16;
  const bool is_sine = (node.op() == Op::sin || node.op() == Op::cos) && is_floating(node.dtype());
  return is_sine && node.numel() <= kLargestTable ? node % 2 : node;
}

}  // namespace systolic::tuning
