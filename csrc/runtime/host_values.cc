#include "runtime/host_values.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/integers.h"
#include "runtime/array.h"

namespace systolic::runtime {
namespace {

using integers::Grid;

constexpr size_t kMostNodes = 64;
// A batch's mask. For more, the device is the quicker.
constexpr int64_t kMostElementsAnswered = 1 << 18;

bool is_known_op(const Value& node) {
  if (!node.is_computed()) return integers::can_evaluate(node);
  return node.node()->array->host &&
         (integers::is_small(node.type()) || (node.dtype() == DType::s64 && node.numel() > 0));
}

bool is_known(const Value& node, std::unordered_set<const Node*>& seen) {
  if (!seen.insert(node.node()).second) return true;
  return seen.size() <= kMostNodes && is_known_op(node) &&
         std::ranges::all_of(node.node()->inputs, [&](Node* input) { return is_known(Value(input), seen); });
}

const Grid& grid_of(const Value& node, std::unordered_map<const Node*, Grid>& grids) {
  if (const auto found = grids.find(node.node()); found != grids.end()) return found->second;
  if (node.is_computed()) {
    const HostCopy& copy = *node.node()->array->host;
    return grids[node.node()] = integers::grid_of(copy.type, copy.bytes.data());
  }
  std::vector<const Grid*> inputs;
  for (Node* input : node.node()->inputs) inputs.push_back(&grid_of(Value(input), grids));
  return grids[node.node()] = integers::evaluate(node, inputs);
}

}  // namespace

std::optional<std::vector<int64_t>> host_values(const Value& value) {
  std::unordered_set<const Node*> seen;
  if (!is_known(value, seen)) return std::nullopt;
  std::unordered_map<const Node*, Grid> grids;
  return integers::elements_of(grid_of(value, grids), value.shape());
}

std::optional<int64_t> host_answer(const Value& scalar) {
  std::unordered_set<const Node*> seen;
  if (scalar.is_computed() || scalar.numel() != 1 || !is_known(scalar, seen)) return std::nullopt;
  const auto rules_out = [](const Node* node) {
    return node->checks || (node->array && node->array->taints) || node->type.numel() > kMostElementsAnswered;
  };
  const bool reads_an_upload = std::ranges::any_of(seen, [](const Node* node) { return node->op == Op::buffer; });
  if (!reads_an_upload || std::ranges::any_of(seen, rules_out)) return std::nullopt;
  return host_values(scalar)->front();
}

}  // namespace systolic::runtime
