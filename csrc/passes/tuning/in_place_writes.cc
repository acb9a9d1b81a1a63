#include "ir/control.h"
#include "passes/tuning/rules.h"

namespace systolic::tuning {
namespace {

// Whether it reads no array, and so cannot be reading the target.
bool is_given_scalar(Value x) {
  while (x.op() == Op::broadcast || x.op() == Op::convert) x = x.input(0);
  return x.op() == Op::constant || (x.op() == Op::parameter && x.rank() == 0);
}

}  // namespace

// XLA fuses the making of an update into the write, which it does in place. It means to refuse where the update reads
// another part of the target, but its test (InstructionFusion::ShouldFuseInPlaceOp) only compares instructions. It
// misses a buffer that is reached through two reshapes, or through two values that are merged later, and the write then
// reads what it has just written. So an update is finished before its write begins, which stays in place.
Value update_finished_before_write(const Value& node) {
  if (node.op() != Op::dynamic_update_slice && node.op() != Op::scatter) return node;
  Values inputs;
  for (Node* input : node.node()->inputs) inputs.emplace_back(input);
  // A scatter's indices are data too.
  for (Value& input : std::span(inputs).subspan(1, node.op() == Op::scatter ? 2 : 1)) {
    if (!is_given_scalar(input)) input = barrier({input})[0];
  }
  return with_inputs(node, inputs);
}

}  // namespace systolic::tuning
