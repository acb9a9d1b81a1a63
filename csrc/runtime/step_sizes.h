// Tells, as a backward pass ends, whether the step is sure to find its memory.
//
// A step that may not is run there and then, so that OutOfMemoryError comes before the optimizer and the user's own
// code have moved on. One that is no larger than an earlier step with the same ops costs a comparison.
// Everything here needs the Lock.
#pragma once

#include "base/lru.h"
#include "cuts/steps.h"
#include "runtime/storage.h"

namespace systolic::runtime {

class StepSizes {
 public:
  using Size = cuts::TrainingStep::Pending;

  // `storages` hold the pending work.
  bool surely_fits(Device& device, const Size& size, std::span<DeviceStorage* const> storages);
  // Whether a step with these ops has run, of any size.
  bool has_run(const Size& size) { return records_.find(size.ops_hash) != nullptr; }
  // Whether the latest steps with these ops had this size too, and ran. The compiler has then accepted their program.
  bool is_steady(const Size& size);
  void note_launch(const Size& size, int64_t working_bytes);

 private:
  struct Record {
    int64_t most_written_bytes = 0;
    // What the latest step of that size needed.
    int64_t working_bytes = 0;
    int64_t latest_written_bytes = 0;
    int64_t repeats = 0;
  };
  Lru<uint64_t, Record> records_;
};

// Whether the device has room for every array of the pending work at once, which XLA never needs.
bool has_room_for_all(Device& device, std::span<DeviceStorage* const> storages);

}  // namespace systolic::runtime
