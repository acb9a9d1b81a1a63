#include "runtime/step_sizes.h"

#include "runtime/runtime.h"

namespace systolic::runtime {
namespace {

constexpr size_t kRememberedSteps = 64;
// Padding may double each side of a matrix.
constexpr double kMostGrowthByPadding = 4;
// The first step creates the optimizer's state, and so has a program of its own.
constexpr int64_t kRepeatsOfSteadyStep = 2;

bool has_room(Device& device, int64_t bytes) {
  return device.memory().has_room(bytes) && device.runtime().executor()->can_allocate(bytes);
}

// As a double, since the sum of a step that can never fit may overflow an integer.
double bytes_of(std::span<const std::shared_ptr<const Program>> functions) {
  double bytes = 0;
  for (const auto& function : functions) {
    for (const Instruction& one : function->instructions())
      bytes += one.op == Op::parameter ? 0 : static_cast<double>(one.type.bytes());
    bytes += bytes_of(function->functions());
  }
  return bytes;
}

}  // namespace

bool has_room_for_all(Device& device, std::span<DeviceStorage* const> storages) {
  if (device.runtime().target().is_dry) return true;
  std::vector<Node*> roots;
  for (const DeviceStorage* storage : storages) roots.push_back(storage->contents().node());
  const Graph graph(roots);
  double bytes = 0;
  for (const Node* node : graph.nodes()) {
    if (is_program_input(node->op)) continue;
    bytes += static_cast<double>(node->type.bytes()) + (node->extras ? bytes_of(node->extras->functions) : 0);
  }
  bytes *= kMostGrowthByPadding;
  return bytes < static_cast<double>(device.memory().capacity) && has_room(device, static_cast<int64_t>(bytes));
}

bool StepSizes::surely_fits(Device& device, const Size& size, std::span<DeviceStorage* const> storages) {
  const Record* record = records_.find(size.ops_hash);
  if (record != nullptr && size.written_bytes <= record->most_written_bytes && has_room(device, record->working_bytes))
    return true;
  return has_room_for_all(device, storages);
}

bool StepSizes::is_steady(const Size& size) {
  const Record* record = records_.find(size.ops_hash);
  return record != nullptr && record->latest_written_bytes == size.written_bytes &&
         record->repeats >= kRepeatsOfSteadyStep;
}

void StepSizes::note_launch(const Size& size, int64_t working_bytes) {
  Record* record = records_.find(size.ops_hash);
  if (record == nullptr) record = &records_.put(size.ops_hash, {}, kRememberedSteps);
  record->repeats = record->latest_written_bytes == size.written_bytes ? record->repeats + 1 : 1;
  record->latest_written_bytes = size.written_bytes;
  if (size.written_bytes < record->most_written_bytes) return;
  record->most_written_bytes = size.written_bytes;
  record->working_bytes = working_bytes;
}

}  // namespace systolic::runtime
