// Makes a training step that fails as if it had never begun, for one thread and device.
//
// There are three lines of defence. A step that may not fit runs before its updates are recorded (step_sizes.h). A
// write is conditional on the checks before it (conditional_writes.h), or is rolled back if its program cannot run
// (rollback.h). And events tell the package to undo what Python has counted meanwhile. Everything here needs the Lock.
#pragma once

#include "runtime/conditional_writes.h"
#include "runtime/rollback.h"
#include "runtime/step_sizes.h"

namespace systolic::runtime {

class StepSafety {
 public:
  StepSafety(Device& device, cuts::LoopDetector& detector)
      : checks(detector.steps()), device_(device), detector_(detector) {}

  // The current step, if it or an earlier one may yet fail, and else 0. Events then say how they end.
  uint64_t step_in_doubt();
  bool has_open_checks() const { return !checks.is_empty(); }
  // Whether the current step's backward pass created the storage.
  bool is_new_gradient(const DeviceStorage& storage) const;

  // What the storage should hold when `contents` are written to it.
  Value filter_write(const DeviceStorage& storage, Value contents);
  // `last` is what it held, which pending work still uses.
  void note_freed(const DeviceStorage& storage, const Node& last);
  // Makes the state that has been assigned so far conditional on the checks so far.
  void keep_assigned_state(std::span<DeviceStorage* const> storages);
  // An op has collectives. Ranks must build equal programs, whichever of them has read its results.
  void note_collective() { has_peers_ = true; }

  // Whether the step, whose backward pass has ended, should run before its updates are recorded.
  bool should_run_early(std::span<DeviceStorage* const> storages);
  // Call these just before another step begins, and before and after work is launched.
  void end_step(std::span<DeviceStorage* const> storages);
  void begin_launch(std::span<DeviceStorage* const> storages, cuts::OpIndex last);
  void end_launch();
  void note_launched(const cuts::TrainingStep& step, int64_t working_bytes);

  // The pending contents of the tensors that had computed ones before, or that were assigned in the place of such.
  Values updates_among(std::span<DeviceStorage* const> storages) const;
  // Undoes work that could not run. `steps` are the one that failed and those after it, if any.
  void roll_back(std::span<DeviceStorage* const> storages, ErrorKind kind, std::span<const cuts::TrainingStep> steps,
                 const Value& narrowed_to = {});
  // Reports the steps that are now known to have failed or passed. Call it on the work's own thread.
  void report_verdicts(std::span<DeviceStorage* const> storages);

  OpenChecks checks;

 private:
  cuts::StepTracker& steps() const { return detector_.steps(); }
  // Storages that were born before this serial are state, and no temporaries of the work that is pending.
  uint64_t lasts_since() const;

  Device& device_;
  cuts::LoopDetector& detector_;
  StepSizes sizes_;
  std::vector<FreedState> freed_;
  // How many of those have been looked at for checks.
  size_t freed_and_kept_ = 0;
  uint64_t window_serial_ = 0;
  std::vector<uint64_t> failed_steps_;
  // Whether the current step was steady when its work so far was launched.
  bool was_steady_ = false;
  // Whether the package waits for events.
  bool is_watched_ = false;
  bool has_peers_ = false;
};

}  // namespace systolic::runtime
