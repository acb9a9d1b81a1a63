#include "runtime/step_safety.h"

#include <ranges>

#include "runtime/ranks.h"
#include "runtime/runtime.h"

namespace systolic::runtime {

uint64_t StepSafety::step_in_doubt() {
  const cuts::TrainingStep* step = steps().current();
  if (step == nullptr) return 0;
  const bool is_steady = step->pending ? sizes_.is_steady(*step->pending) : was_steady_;
  if (is_steady && checks.is_empty()) return 0;
  is_watched_ = true;
  return step->id;
}

bool StepSafety::is_new_gradient(const DeviceStorage& storage) const {
  return steps().current() != nullptr && storage.birth() >= steps().current()->backward_start;
}

uint64_t StepSafety::lasts_since() const {
  return std::max(window_serial_, steps().current() != nullptr ? steps().current()->id : 0);
}

Value StepSafety::filter_write(const DeviceStorage& storage, Value contents) {
  if (checks.is_empty() || !contents.defined()) return contents;
  return checks.filter_write(storage, contents, detector_.window().now, lasts_since());
}

void StepSafety::note_freed(const DeviceStorage& storage, const Node& last) {
  const cuts::TrainingStep* step = steps().current();
  // Once its updates have been launched and its checks have passed, a step is over.
  const bool is_in_step = step != nullptr && step->backward_end != cuts::kNever &&
                          (step->pending || !step->has_updated_weights || checks.carried().defined());
  const bool is_state = is_in_step ? storage.birth() <= step->id : storage.birth() <= window_serial_ || is_fill(last);
  if (!is_state || steps().is_backward_running()) return;
  // Replacing a weight, as `weight.data = ...` does, is one of the step's updates.
  if (is_in_step && storage.is_weight()) steps().wrote(0, /*is_weight=*/true, /*adds_to_gradient=*/false);
  FreedState& freed = freed_.emplace_back(storage.past().versions, next_serial(), is_in_step ? step->backward_end : 0);
  if (const Value& backup = storage.past().backup; backup.defined())
    freed.versions = freed.versions.inserted(0, backup.node()->serial);
  freed.versions.push_back(last.serial);
}

bool StepSafety::should_run_early(std::span<DeviceStorage* const> storages) {
  const cuts::TrainingStep* step = steps().current();
  // Ranks hold different amounts, but must cut a program with collectives alike.
  if (step == nullptr || !step->pending || is_in_rendezvous()) return false;
  // If the compiler refused it later, zero_grad() would have dropped the earlier batches' gradients with this one's.
  if (step->accumulates && !sizes_.has_run(*step->pending)) return true;
  return !sizes_.surely_fits(device_, *step->pending, storages);
}

void StepSafety::keep_assigned_state(std::span<DeviceStorage* const> storages) {
  const auto fresh = std::span(freed_).subspan(std::exchange(freed_and_kept_, freed_.size()));
  if (fresh.empty() || checks.is_empty()) return;
  for (const auto& [successor, predecessor, last_contents] : find_assignments(storages, fresh)) {
    const Value& contents = successor->contents();
    // Zeros that a checked op has scattered into were a temporary, and the result must stay spoiled.
    if (contents.node()->checks && is_fill(*last_contents.node())) continue;
    const uint64_t oldest = contents.node()->oldest_check;
    const Value holds = predecessor->backward_end != 0 || oldest != cuts::kNever ? checks.condition(oldest) : Value();
    if (holds.defined()) successor->amend(written_if(holds, contents, last_contents));
  }
}

void StepSafety::end_step(std::span<DeviceStorage* const> storages) {
  keep_assigned_state(storages);
  checks.end_step();
}

void StepSafety::begin_launch(std::span<DeviceStorage* const> storages, cuts::OpIndex last) {
  keep_assigned_state(storages);
  checks.launch_up_to(last);
  const cuts::TrainingStep* step = steps().current();
  if (step != nullptr && step->pending) was_steady_ = sizes_.is_steady(*step->pending);
}

void StepSafety::end_launch() {
  freed_.clear();
  freed_and_kept_ = 0;
  window_serial_ = next_serial();
}

void StepSafety::note_launched(const cuts::TrainingStep& step, int64_t working_bytes) {
  sizes_.note_launch(*step.pending, working_bytes);
}

Values StepSafety::updates_among(std::span<DeviceStorage* const> storages) const {
  Values updates;
  for (const DeviceStorage* storage : storages) {
    if (storage->is_pending() && storage->past().backup.defined()) updates.push_back(storage->contents());
  }
  for (const Assignment& one : find_assignments(storages, freed_)) updates.push_back(one.successor->contents());
  return updates;
}

void StepSafety::roll_back(std::span<DeviceStorage* const> storages, ErrorKind kind,
                           std::span<const cuts::TrainingStep> failed, const Value& narrowed_to) {
  runtime::roll_back(storages, freed_, {kind, failed.empty() ? nullptr : &failed.front(), narrowed_to});
  checks.drop_unlaunched(!failed.empty());
  if (failed.empty()) return;
  for (const cuts::TrainingStep& step : failed) failed_steps_.push_back(step.id);
  steps().abandon();
}

void StepSafety::report_verdicts(std::span<DeviceStorage* const> storages) {
  if (checks.is_empty() && failed_steps_.empty() && !is_watched_) return;
  keep_assigned_state(storages);
  std::vector<uint64_t> failed = checks.take_failed_steps(has_peers_);
  if (!failed.empty() && steps().current() != nullptr && failed.back() == steps().current()->id) steps().abandon();
  failed.insert(failed.end(), failed_steps_.begin(), failed_steps_.end());
  failed_steps_.clear();
  if (!is_watched_) return;
  const Events& events = device_.runtime().events;
  for (const uint64_t step : failed | std::views::reverse) events.report(StepFailed{step});
  if (!storages.empty() || !checks.is_empty()) return;
  is_watched_ = false;
  events.report(StepsSettled{});
}

}  // namespace systolic::runtime
