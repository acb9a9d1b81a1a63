// What becomes of pending writes when their program cannot be compiled or given its memory.
//
// A storage goes back to its latest contents that owe nothing to the failure. In a training step those are the ones
// that it had when the step began. One that has no such contents keeps its pending Value, which is tried again if it is
// ever used.
#pragma once

#include "runtime/assignments.h"

namespace systolic::runtime {

struct Failure {
  ErrorKind kind;
  // The training step that failed, or null.
  const cuts::TrainingStep* step;
  // Defined if this value has failed by itself too.
  Value narrowed_to;
};

// Needs the Lock.
void roll_back(std::span<DeviceStorage* const> storages, std::span<const FreedState> freed, const Failure& failure);

}  // namespace systolic::runtime
