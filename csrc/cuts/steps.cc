#include "cuts/steps.h"

#include <algorithm>

#include "base/hash.h"

namespace systolic::cuts {

bool StepTracker::begins_step(OpKind kind) const {
  const TrainingStep* step = current();
  if (kind == OpKind::forward) return step == nullptr || step->final_backward || step->has_updated_weights;
  if (!is_backward(kind)) return false;
  if (step == nullptr) return true;
  return !is_backward_running_ && step->backward_end != kNever && (step->has_updated_weights || !step->has_forward);
}

void StepTracker::add_op(uint64_t op, OpKind kind, Moment now) {
  if (begins_step(kind)) steps_.push_back({.id = now.serial, .first_op = now.op, .has_forward = !is_backward(kind)});
  kind_ = kind;
  now_ = now;
  if (!window_start_) window_start_ = now;
  if (!is_in_pass()) return;
  TrainingStep& step = steps_.back();
  step.last_op = now.op;
  if (!step.pending) step.pending = {now};
  step.pending->ops_hash = mix(step.pending->ops_hash, op);
  is_backward_running_ = is_backward(kind);
  if (is_backward(kind)) step.backward_start = std::min(step.backward_start, now.serial);
  if (kind == OpKind::final_backward) step.final_backward = now.op;
}

void StepTracker::wrote(int64_t bytes, bool is_weight, bool adds_to_gradient) {
  if (steps_.empty()) return;
  TrainingStep& step = steps_.back();
  if (is_in_pass() && step.pending) step.pending->written_bytes += bytes;
  step.accumulates |= adds_to_gradient;
  // Once its updates have been launched the step is over, and a later write is somebody else's.
  if (!is_weight || (step.has_updated_weights && !step.pending)) return;
  step.has_updated_weights = true;
  step.last_op = now_.op;
  if (!step.pending) step.pending = {window_start_.value_or(now_)};
}

void StepTracker::end_backward(uint64_t serial) {
  is_backward_running_ = false;
  if (!steps_.empty()) steps_.back().backward_end = serial;
}

void StepTracker::restart(OpIndex last) {
  window_start_.reset();
  if (steps_.empty()) return;
  steps_.erase(steps_.begin(), steps_.end() - 1);
  if (steps_.back().first_op <= last) steps_.back().pending.reset();
}

void StepTracker::abandon() {
  steps_.clear();
  is_backward_running_ = false;
}

std::vector<TrainingStep> StepTracker::pending() const {
  std::vector<TrainingStep> found;
  std::ranges::copy_if(steps_, std::back_inserter(found), [](const auto& step) { return step.pending.has_value(); });
  return found;
}

}  // namespace systolic::cuts
