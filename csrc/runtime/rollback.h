// What becomes of pending writes when their program cannot be compiled or given its memory.
//
// A storage goes back to its latest contents that owe nothing to the failure. In a training step those are the ones
// that it had when the step began. One that has no such contents keeps its pending Value, which is tried again if it is
// ever used.
#pragma once

#include "runtime/storage.h"

namespace systolic::runtime {

// The serials of the first nodes of a training step's passes.
struct TrainingStep {
  uint64_t forward_start;
  uint64_t backward_start = UINT64_MAX;
  bool has_updated_weights = false;
};

struct Failure {
  ErrorKind kind;
  // Those that the failed work belongs to, in order.
  std::span<const TrainingStep> steps;
  // Defined if this value has failed by itself too.
  Value narrowed_to;
};

// Needs the Lock.
void roll_back(std::span<DeviceStorage* const> storages, const Failure& failure);

}  // namespace systolic::runtime
