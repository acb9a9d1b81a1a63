#include "ir/subnormals.h"

#include <bit>
#include <cmath>

#include "ir/number.h"

namespace systolic {
namespace {

// The number that x stands for if it is subnormal, or else 0. A bfloat16 is a converted float32, and has its range.
double subnormal_in(const Value& x) {
  const Node* node = x.node();
  if (!node->type.shape.empty()) return 0;
  while (node->op == Op::convert && (node->type.dtype == DType::bf16 || node->type.dtype == DType::f32)) {
    node = node->inputs[0];
  }
  if ((node->op != Op::number && node->op != Op::constant) || node->type.dtype != compute_type(x.dtype())) return 0;
  const int64_t bits = node->attributes[0];
  if (node->type.dtype == DType::f32) {
    const auto number = std::bit_cast<float>(static_cast<uint32_t>(bits));
    return std::fpclassify(number) == FP_SUBNORMAL ? number : 0;
  }
  const auto number = std::bit_cast<double>(bits);
  return node->type.dtype == DType::f64 && std::fpclassify(number) == FP_SUBNORMAL ? number : 0;
}

}  // namespace

bool is_subnormal_number(const Value& x) { return subnormal_in(x) != 0; }

Value at_least_normal(const Value& x) {
  const double number = subnormal_in(x);
  return number == 0 ? x : input(std::copysign(smallest_normal(x.dtype()), number), x.dtype());
}

Value scaled_to_normal(const Value& x) { return input(subnormal_in(x) * kSubnormalScale, x.dtype()); }

}  // namespace systolic
