#include "runtime/assignments.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_map>

namespace systolic::runtime {
namespace {

// More than the formula of any optimizer has.
constexpr size_t kMostNodesSearched = 96;

using Freed = std::unordered_map<uint64_t, const FreedState*>;

// The nearest node of the storage's type that a freed storage held last, or null.
Node* nearest_predecessor(const DeviceStorage& storage, const Freed& freed) {
  std::vector<Node*> nodes{storage.contents().node()};
  for (size_t i = 0; i < nodes.size() && i < kMostNodesSearched; ++i) {
    if (freed.contains(nodes[i]->serial) && nodes[i]->type == nodes[0]->type) return nodes[i];
    for (Node* input : nodes[i]->inputs) {
      if (std::ranges::find(nodes, input) == nodes.end()) nodes.push_back(input);
    }
  }
  return nullptr;
}

}  // namespace

std::vector<Assignment> find_assignments(std::span<DeviceStorage* const> storages, std::span<const FreedState> freed) {
  if (freed.empty()) return {};
  Freed by_last_contents;
  for (const FreedState& one : freed) by_last_contents.emplace(one.versions.back(), &one);
  std::vector<DeviceStorage*> oldest_first(storages.begin(), storages.end());
  std::ranges::sort(oldest_first, {}, &DeviceStorage::id);
  std::map<const FreedState*, Assignment> found;
  for (DeviceStorage* storage : oldest_first) {
    if (!storage->is_pending() || storage->past().backup.defined()) continue;
    Node* last = nearest_predecessor(*storage, by_last_contents);
    if (last == nullptr) continue;
    // An assignment frees the old tensor just after the new one is made. In a step, an update may take several
    // assignments. Elsewhere, those may be a loop's iterations.
    const FreedState* predecessor = by_last_contents.at(last->serial);
    const bool comes_next = storage->birth() <= predecessor->death;
    if (predecessor->backward_end != 0 && storage->birth() <= predecessor->backward_end) continue;
    if (comes_next || (predecessor->backward_end != 0 && !found.contains(predecessor)))
      found.insert_or_assign(predecessor, Assignment{storage, predecessor, Value(last)});
  }
  const auto assignments = found | std::views::values;
  return {assignments.begin(), assignments.end()};
}

}  // namespace systolic::runtime
