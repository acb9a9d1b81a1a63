#include "runtime/host_values.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "pjrt/placeholder.h"
#include "runtime/float_tests.h"
#include "runtime/runtime.h"
#include "runtime/trace_scope.h"

namespace systolic::runtime {
namespace {

using integers::Grid;
using Grids = std::unordered_map<const Node*, Grid>;

constexpr size_t kMostNodes = 64;
// A batch's mask. For more, the device is the quicker.
constexpr int64_t kMostElementsAnswered = 1 << 18;
// Each fetch is a trip to the device, as a launch would be.
constexpr size_t kMostFetches = 2;
constexpr int64_t kMostElementsFetched = 256;
// With more ops pending, the read is a loop's usual place to end its program.
constexpr size_t kMostOpsPendingAtFetch = 8;

bool is_on_host(const Value& node) {
  if (!node.is_computed())
    return integers::can_evaluate(node) &&
           std::ranges::none_of(node.node()->inputs, is_inexact, [](const Node* x) { return x->type.dtype; });
  return node.node()->array->host &&
         (integers::is_small(node.type()) || (node.dtype() == DType::s64 && node.numel() > 0));
}

bool can_be_fetched(const Value& node) {
  if (!node.is_computed() || node.numel() > kMostElementsFetched) return false;
  const auto& buffer = node.node()->array->buffer;
  return buffer && !pjrt::is_placeholder(*buffer) &&
         (integers::is_small(node.type()) || float_tests::can_evaluate(node));
}

// Whether all the nodes that lead to one pass a test, and are few.
template <class Test>
bool all_lead_from(const Value& node, std::unordered_set<Node*>& seen, const Test& passes) {
  if (!seen.insert(node.node()).second) return true;
  return seen.size() <= kMostNodes && passes(node) && std::ranges::all_of(node.node()->inputs, [&](Node* input) {
           return all_lead_from(Value(input), seen, passes);
         });
}

const Grid& grid_of(const Value& node, Grids& grids) {
  if (const auto found = grids.find(node.node()); found != grids.end()) return found->second;
  if (node.is_computed()) {
    const HostCopy& copy = *node.node()->array->host;
    return grids[node.node()] = integers::grid_of(copy.type, copy.bytes.data());
  }
  std::vector<const Grid*> inputs;
  for (Node* input : node.node()->inputs) inputs.push_back(&grid_of(Value(input), grids));
  return grids[node.node()] = is_on_host(node) ? integers::evaluate(node, inputs) : float_tests::evaluate(node, inputs);
}

bool has_answered(const Node* node) { return node->array && node->array->host && node->array->host->has_answered; }

}  // namespace

std::optional<std::vector<int64_t>> host_values(const Value& value) {
  std::unordered_set<Node*> seen;
  if (!all_lead_from(value, seen, is_on_host)) return std::nullopt;
  Grids grids;
  return integers::elements_of(grid_of(value, grids), value.shape());
}

std::optional<std::vector<int64_t>> host_answer(const Lock& lock, Device& device, const Value& value) {
  if (value.is_computed() || is_inexact(value.dtype())) return std::nullopt;
  // What follows from sizes and numbers alone is the same at every replay.
  if (TraceScope::current() != nullptr) return Capture::current() != nullptr ? host_values(value) : std::nullopt;
  const bool may_fetch = device.pending().op_count() <= kMostOpsPendingAtFetch;
  Values fetched;
  bool reads_an_array = false;
  const auto passes = [&](const Value& node) {
    if (node.node()->checks || node.numel() > kMostElementsAnswered) return false;
    reads_an_array |= node.is_computed();
    if (is_on_host(node)) return !node.is_computed() || !node.node()->array->taints;
    if (!node.is_computed()) return float_tests::can_evaluate(node);
    fetched.push_back(node);
    return may_fetch && can_be_fetched(node) && fetched.size() <= kMostFetches;
  };
  std::unordered_set<Node*> seen;
  if (!all_lead_from(value, seen, passes) || !reads_an_array) return std::nullopt;

  Grids grids;
  std::vector<std::vector<char>> bytes;
  for (const Value& one : fetched) {
    const Computed computed{one.node()->array, one.type()};
    char* const data = bytes.emplace_back(one.type().bytes()).data();
    lock.while_released([&] { device.read(computed, data); });
    grids[one.node()] = (is_inexact(one.dtype()) ? float_tests::grid_of : integers::grid_of)(one.type(), data);
  }
  // Some of the pending ops may have run meanwhile.
  const auto is_at_hand = [&](const Value& node) {
    if (node.is_computed() && node.node()->array->host) node.node()->array->host->has_answered = true;
    return !node.is_computed() || is_on_host(node) || grids.contains(node.node());
  };
  seen.clear();
  if (!all_lead_from(value, seen, is_at_hand)) return std::nullopt;
  device.runtime().counts.add(&exec::Stats::host_answers);
  return integers::elements_of(grid_of(value, grids), value.shape());
}

std::vector<std::shared_ptr<const HostCopy>> host_copies_of_outputs(const Extraction& work, Memory& memory) {
  if (std::ranges::none_of(work.graph().inputs(), has_answered)) return {};
  const auto is_known = [](const Value& node) {
    return !node.node()->checks && node.numel() <= kMostElementsAnswered && is_on_host(node) &&
           !(node.is_computed() && node.node()->array->taints);
  };
  std::vector<std::shared_ptr<const HostCopy>> copies(work.outputs().size());
  Grids grids;
  for (size_t i = 0; i < copies.size(); ++i) {
    const Value output(work.outputs()[i]);
    std::unordered_set<Node*> seen;
    if (!integers::is_small(output.type()) || !all_lead_from(output, seen, is_known) ||
        std::ranges::none_of(seen, has_answered))
      continue;
    const int64_t width = byte_width(output.dtype());
    std::vector<char> bytes(output.type().bytes());
    char* next = bytes.data();
    // An integer's low bytes come first.
    for (const int64_t& element : integers::elements_of(grid_of(output, grids), output.shape()))
      next = std::copy_n(reinterpret_cast<const char*>(&element), width, next);
    copies[i] = std::make_shared<const HostCopy>(output.type(), std::move(bytes),
                                                 Charge(memory.host_copy_bytes, output.type().bytes()));
    copies[i]->was_sent = true;
  }
  return copies;
}

}  // namespace systolic::runtime
