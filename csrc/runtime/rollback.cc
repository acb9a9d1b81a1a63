#include "runtime/rollback.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "ir/graph.h"
#include "runtime/array.h"

namespace systolic::runtime {
namespace {

// By serial. They are held, since going back frees nodes.
using SoundValues = std::unordered_map<uint64_t, Value>;

int64_t bytes_of(const Node* node) { return is_program_input(node->op) ? 0 : node->type.bytes(); }

SoundValues sound_values(std::span<Node* const> roots, const Failure& failure) {
  std::unordered_set<const Node*> suspects;
  if (failure.narrowed_to.defined()) {
    const Graph cone(std::array{failure.narrowed_to.node()});
    suspects.insert(cone.nodes().begin(), cone.nodes().end());
  }
  const Graph graph(roots);
  const int64_t largest = bytes_of(std::ranges::max(graph.nodes(), {}, bytes_of));
  const auto is_culprit = [&](const Node* node) {
    if (is_program_input(node->op)) return false;
    // XLA does not say which op found no memory, so the blame goes to the largest arrays.
    if (failure.step == nullptr && failure.kind == ErrorKind::out_of_memory) return bytes_of(node) >= largest / 2;
    if (is_fill(*node)) return false;
    if (failure.step != nullptr) return node->serial >= failure.step->pending->start.serial;
    return suspects.empty() || suspects.contains(node);
  };
  SoundValues sound;
  for (Node* node : graph.nodes()) {
    const auto is_sound = [&](const Node* input) { return sound.contains(input->serial); };
    if (!is_culprit(node) && std::ranges::all_of(node->inputs, is_sound)) sound.emplace(node->serial, node);
  }
  return sound;
}

// Undefined if none of them is sound.
Value latest_among(std::span<const uint64_t> versions, const SoundValues& sound) {
  for (const uint64_t serial : versions | std::views::reverse) {
    if (const auto found = sound.find(serial); found != sound.end()) return found->second;
  }
  return {};
}

// Work that runs in pieces may have finished some of a step's writes before another piece failed.
void undo_finished_write(DeviceStorage& storage, uint64_t step_start) {
  const auto& [backup, versions] = storage.past();
  if (!backup.defined() || storage.birth() > step_start || storage.contents().node()->serial < step_start) return;
  const Array& before = *backup.node()->array;
  const bool is_gone = before.lost || (before.buffer && before.buffer->is_consumed());
  if ((versions.empty() || versions[0] >= step_start) && !is_gone) storage.go_back_to(backup);
}

}  // namespace

void roll_back(std::span<DeviceStorage* const> storages, std::span<const FreedState> freed, const Failure& failure) {
  std::vector<Node*> roots;
  for (DeviceStorage* storage : storages) {
    if (storage->is_pending()) roots.push_back(storage->contents().node());
    if (!storage->is_pending() && failure.step != nullptr)
      undo_finished_write(*storage, failure.step->pending->start.serial);
  }
  if (roots.empty()) return;
  const SoundValues sound = sound_values(roots, failure);
  const auto is_sound = [&](const DeviceStorage& one) {
    return !one.is_pending() || sound.contains(one.contents().node()->serial);
  };
  const cuts::TrainingStep* step = failure.step;
  for (DeviceStorage* storage : storages) {
    if (is_sound(*storage)) continue;
    const auto& [backup, versions] = storage->past();
    // What a forward pass builds and keeps, such as a mask, must not be left half built.
    const bool is_accumulator = step != nullptr && storage->birth() >= step->backward_start;
    const bool may_go_back = step != nullptr ? storage->birth() <= step->pending->start.serial || is_accumulator
                                             : failure.kind == ErrorKind::out_of_memory || backup.defined();
    if (!may_go_back) continue;
    if (Value earlier = latest_among(versions, sound); earlier.defined()) {
      storage->go_back_to(std::move(earlier));
    } else if (backup.defined()) {
      storage->go_back_to(backup);
    } else if (is_accumulator) {
      storage->abandon();
    }
  }
  // Only what has no sound contents of its own takes those of its predecessor.
  for (const auto& [successor, predecessor, last_contents] : find_assignments(storages, freed)) {
    Value earlier = is_sound(*successor) ? Value() : latest_among(predecessor->versions, sound);
    if (earlier.defined()) successor->go_back_to(std::move(earlier));
  }
}

}  // namespace systolic::runtime
