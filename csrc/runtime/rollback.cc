#include "runtime/rollback.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "ir/graph.h"

namespace systolic::runtime {
namespace {

int64_t bytes_of(const Node* node) { return is_program_input(node->op) ? 0 : node->type.bytes(); }

// XLA does not say which op found no memory, so the blame goes to the largest arrays.
std::function<bool(const Node*)> is_heavy_in(const Graph& graph) {
  const int64_t largest = bytes_of(std::ranges::max(graph.nodes(), {}, bytes_of));
  return [largest](const Node* node) { return !is_program_input(node->op) && bytes_of(node) >= largest / 2; };
}

// The last that began before anything heavy was recorded.
const TrainingStep* failed_step(const Graph& graph, const Failure& failure) {
  if (failure.steps.empty()) return nullptr;
  const TrainingStep* step = &failure.steps.front();
  if (failure.kind != ErrorKind::out_of_memory) return step;
  uint64_t first_heavy = UINT64_MAX;
  for (const Node* node : graph.nodes() | std::views::filter(is_heavy_in(graph)))
    first_heavy = std::min(first_heavy, node->serial);
  for (const TrainingStep& one : failure.steps) step = one.forward_start <= first_heavy ? &one : step;
  return step;
}

}  // namespace

void roll_back(std::span<DeviceStorage* const> storages, const Failure& failure) {
  std::unordered_set<const Node*> suspects;
  if (failure.narrowed_to.defined()) {
    const Graph cone(std::array{failure.narrowed_to.node()});
    suspects.insert(cone.nodes().begin(), cone.nodes().end());
  }
  std::vector<Node*> roots;
  for (const DeviceStorage* storage : storages) {
    if (storage->is_pending()) roots.push_back(storage->contents().node());
  }
  if (roots.empty()) return;
  const Graph graph(roots);
  const TrainingStep* step = failed_step(graph, failure);
  const bool lacks_memory = failure.kind == ErrorKind::out_of_memory;
  const auto is_heavy = is_heavy_in(graph);
  const auto is_culprit = [&](const Node* node) {
    if (step == nullptr && lacks_memory) return is_heavy(node);
    if (is_program_input(node->op) || is_fill(*node)) return false;
    return step != nullptr ? node->serial >= step->forward_start : suspects.empty() || suspects.contains(node);
  };

  // By serial. They are held, since going back frees nodes.
  std::unordered_map<uint64_t, Value> sound;
  for (Node* node : graph.nodes()) {
    const auto is_sound = [&](const Node* input) { return sound.contains(input->serial); };
    if (!is_culprit(node) && std::ranges::all_of(node->inputs, is_sound)) sound.emplace(node->serial, node);
  }
  for (DeviceStorage* storage : storages) {
    if (!storage->is_pending() || sound.contains(storage->contents().node()->serial)) continue;
    const auto& [backup, versions] = storage->past();
    // What a forward pass builds and keeps, such as a mask, must not be left half built.
    const bool is_accumulator = step != nullptr && storage->birth() >= step->backward_start;
    const bool may_go_back =
        step != nullptr ? storage->birth() <= step->forward_start || is_accumulator : lacks_memory || backup.defined();
    if (!may_go_back) continue;
    const auto newest_first = versions | std::views::reverse;
    const auto version = std::ranges::find_if(newest_first, [&](uint64_t serial) { return sound.contains(serial); });
    if (version != newest_first.end()) {
      storage->go_back_to(sound.at(*version));
    } else if (backup.defined()) {
      storage->go_back_to(backup);
    } else if (is_accumulator) {
      storage->abandon();
    }
  }
}

}  // namespace systolic::runtime
