#include "runtime/checks.h"

#include <algorithm>

#include "ir/elementwise.h"
#include "ir/reduce.h"
#include "runtime/host_values.h"

namespace systolic::runtime {

bool check_on_host(const Value& values, const RangeCheck& range) {
  const std::optional<std::vector<int64_t>> known = host_values(values);
  if (!known) return false;
  const auto outside = std::ranges::find_if(*known, [&](int64_t one) { return one < range.low || one > range.high; });
  if (outside != known->end()) throw Error(range.kind, range.message(*outside));
  return true;
}

Check make_check(std::string op, const Value& values, RangeCheck range) {
  const bool is_narrow = byte_width(values.dtype()) <= 4 && values.dtype() != DType::u32 && range.low >= INT32_MIN &&
                         range.high <= INT32_MAX;
  Value shifted = values.to(is_narrow ? DType::s32 : DType::s64);
  if (range.low != 0) shifted = shifted - range.low;
  // As unsigned numbers, the elements that are too small are too large, so one reduction finds both.
  const Value worst = amax(bitcast(shifted, is_narrow ? DType::u32 : DType::u64), all_axes(values));
  return {std::make_shared<const CheckSpec>(std::move(op), std::move(range), is_narrow), worst.to(DType::u64)};
}

Value guarded(const Value& result, const Checks& checks, uint64_t first_serial) {
  if (!result.defined() || result.node()->serial < first_serial || result.is_computed()) return result;
  const auto held = std::make_shared<const NodeChecks>(checks);
  const Node* newest = checks.back()->worst_offset.node();
  const auto hang_on = [&](Node& node) {
    node.checks = held;
    node.oldest_check = std::min(node.oldest_check, checks.front()->worst_offset.node()->serial);
  };
  if (result.op() == Op::result && newest->op == Op::result && result.node()->inputs[0] == newest->inputs[0]) {
    hang_on(*result.node());
    return result;
  }
  // A check may be of the result itself. Hung on an older node than its own, it would keep itself alive.
  const Value outer = result.node()->serial > newest->serial ? result : make_node(Op::reshape, result.type(), result);
  // The op's other late nodes get them too, since a later view may bypass the result.
  for (std::vector<Node*> nodes{outer.node()}; !nodes.empty();) {
    Node* node = nodes.back();
    nodes.pop_back();
    if (node->serial <= newest->serial || node->checks || node->inputs.empty()) continue;
    hang_on(*node);
    nodes.insert(nodes.end(), node->inputs.begin(), node->inputs.end());
  }
  return outer;
}

}  // namespace systolic::runtime
