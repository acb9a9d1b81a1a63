#include "passes/tuning/rules.h"

namespace systolic::tuning {

// The CPU plugin leaves a product with a wider result to a library if its first look at the sizes says so. Later passes
// may change the product so that the library refuses it, and the launch then fails. So the operands are widened here.
Value product_of_wide_operands(const Value& node) {
  if ((node.op() != Op::dot && node.op() != Op::convolution) || node.input(0).dtype() == node.dtype()) return node;
  // The library takes no single bytes.
  if (node.op() == Op::dot && byte_width(node.input(0).dtype()) == 1) return node;
  return with_inputs(node, {node.input(0).to(node.dtype()), node.input(1).to(node.dtype())});
}

}  // namespace systolic::tuning
