#include "runtime/pending_work.h"

#include <algorithm>

#include "base/hash.h"
#include "runtime/runtime.h"
#include "runtime/thread_id.h"
#include "runtime/trace_scope.h"

namespace systolic::runtime {
namespace {

using cuts::Trigger;

// It expires when this thread ends.
std::weak_ptr<void> this_thread_token() {
  thread_local const std::shared_ptr<void> token = std::make_shared<char>();
  return token;
}

}  // namespace

PendingWork::PendingWork(Device& device)
    : device_(device),
      thread_id_(this_thread_id()),
      thread_(this_thread_token()),
      detector_(thread_id_, device.runtime().limits) {}

void PendingWork::begin_op(const Lock& lock, const Operation& op) {
  if (TraceScope::current() != nullptr) return;
  // After a cut, the op is announced again as the first of the next window.
  while (true) {
    if (failure_) raise_failure();
    for (const auto& [storage, manner, is_parameter] : op.uses) {
      storage->is_parameter_ |= is_parameter;
      const bool is_computed = storage->contents().defined() && storage->contents().is_computed();
      detector_.touch(storage->use_, mix(op.id, manner), is_parameter || is_computed);
    }
    detector_.announce(op.id, op.kind);
    const std::optional<cuts::Cut> cut = cuts::decide(detector_.window(), Trigger::op_begins, device_.runtime().limits);
    if (!cut) break;
    run(lock, *cut, {});
    raise_failure();
  }
  for (const Use& use : op.uses) adopt(*use.storage);
  detector_.add_op(storages_.size(), op.weight);
  note_kind(op.kind);
}

void PendingWork::note_kind(OpKind kind) {
  if (kind == OpKind::forward) {
    const bool goes_on =
        has_forward_ && steps_.back().backward_start == UINT64_MAX && !steps_.back().has_updated_weights;
    if (!goes_on) steps_.push_back({next_serial()});
    has_forward_ = true;
  } else if ((kind == OpKind::backward || kind == OpKind::final_backward) && !steps_.empty()) {
    steps_.back().backward_start = std::min(steps_.back().backward_start, next_serial());
  }
  has_collectives_ |= kind == OpKind::collective;
}

void PendingWork::add_checks(const Checks& checks) {
  TraceScope* scope = TraceScope::current();
  for (const auto& one : checks) {
    one->recorded = detector_.window().now;
    one->recorder = weak_from_this();
    (scope != nullptr ? scope->checks : checks_).push_back(one);
  }
}

void PendingWork::note_upload(const Lock& lock, int64_t bytes) {
  if (detector_.window().length > 0) detector_.window().uploaded_bytes += bytes;
  if (TraceScope::current() == nullptr) report(lock, Trigger::upload);
}

void PendingWork::adopt(DeviceStorage& storage) {
  if (storage.work_ == nullptr && storage.is_pending() && TraceScope::current() == nullptr) list(storage);
}

void PendingWork::note_write(DeviceStorage& storage) {
  detector_.wrote(storage.use_);
  detector_.window().written_bytes += storage.bytes();
  if (storage.is_parameter_ && !steps_.empty()) steps_.back().has_updated_weights = true;
  const bool is_pending = storage.is_pending();
  if (storage.work_ != nullptr && (storage.work_ != this || !is_pending)) storage.work_->forget(storage);
  if (is_pending) list(storage);
}

void PendingWork::list(DeviceStorage& storage) {
  storage.written_ = detector_.window().now;
  if (storage.work_ != nullptr) return;
  storage.work_ = this;
  storage.pending_index_ = storages_.size();
  storages_.push_back(&storage);
}

void PendingWork::forget(DeviceStorage& storage) {
  storages_.back()->pending_index_ = storage.pending_index_;
  storages_[storage.pending_index_] = storages_.back();
  storages_.pop_back();
  storage.work_ = nullptr;
}

std::optional<cuts::Cut> PendingWork::decide(Trigger trigger) {
  std::erase_if(checks_, [](const auto& one) { return one->result != nullptr; });
  detector_.window().has_checks = !checks_.empty();
  // Ranks hold different amounts, but must cut a program with collectives alike.
  const int64_t enough = device_.runtime().limits.least_bytes_to_recompute;
  detector_.window().resident_bytes = has_collectives_ ? enough : device_.memory().bytes_in_use();
  return cuts::decide(detector_.window(), trigger, device_.runtime().limits);
}

void PendingWork::report(const Lock& lock, Trigger trigger, const Value& wanted) {
  if (const std::optional<cuts::Cut> cut = decide(trigger)) run(lock, *cut, wanted);
}

void PendingWork::report_from_outside(const Lock& lock, Trigger trigger) {
  if (has_collectives_ || (storages_.empty() && checks_.empty())) return;
  try {
    report(lock, trigger);
  } catch (const Error& error) {
    failure_ = error;
  }
}

void PendingWork::run(const Lock& lock, const cuts::Cut& cut, const Value& wanted) {
  TraceScope::refuse_host_read();
  detector_.restart(cut.reason);
  has_collectives_ = false;
  std::vector<TrainingStep> steps = std::exchange(steps_, {});
  if (!steps.empty() && !steps.back().has_updated_weights) steps_ = {steps.back()};
  if (!std::exchange(has_forward_, false) && !steps_.empty()) steps.clear();
  try {
    try {
      device_.launcher().run(lock, {[&] { return collect(cut, wanted); }, cut.reason, *this});
    } catch (const Error& error) {
      recover(lock, error, wanted, steps);
    }
  } catch (...) {
    // After Ctrl-C too, so that a later read does not wait for all of it again.
    set_aside();
    throw;
  }
  drop_finished();
  if (cut.reason != cuts::Reason::poll) device_.launcher().wait_until(lock, device_.runtime().limits.launches_ahead);
}

Batch PendingWork::collect(const cuts::Cut& cut, const Value& wanted) {
  drop_finished();
  Batch batch;
  for (DeviceStorage* storage : storages_) {
    if (storage->written_ > cut.last || cut.reason == cuts::Reason::exit) continue;
    batch.roots.push_back(storage->contents());
    batch.storages.push_back(storage);
  }
  if (wanted.defined()) batch.roots.push_back(wanted);
  // By what they are before when they came, so that the program depends on the dataflow alone.
  std::ranges::sort(batch.roots, {},
                    [](const Value& one) { return std::pair(one.node()->ancestry_hash, one.node()->serial); });
  std::ranges::copy_if(checks_, std::back_inserter(batch.checks),
                       [&](const auto& one) { return one->recorded <= cut.last; });
  return batch;
}

// Raises unless `wanted` can be computed by itself. The other work is then set aside, and raises when it is used.
void PendingWork::recover(const Lock& lock, const Error& error, const Value& wanted,
                          std::span<const TrainingStep> steps) {
  const auto is_other = [&](const DeviceStorage* one) {
    return one->is_pending() && one->contents().node() != wanted.node();
  };
  const bool tries_alone =
      steps.empty() && wanted.defined() && (std::ranges::any_of(storages_, is_other) || !checks_.empty());
  // They still hang on the values that they guard.
  checks_.clear();
  steps_.clear();
  has_forward_ = false;
  try {
    if (!tries_alone) throw error;
    device_.launcher().run(lock, {[&] { return Batch{{wanted}}; }, cuts::Reason::retry, *this});
  } catch (const Error& last) {
    roll_back(storages_, {last.kind(), steps, tries_alone ? wanted : Value()});
    throw;
  }
  set_aside();
}

void PendingWork::drop_finished() {
  for (size_t i = storages_.size(); i-- > 0;) {
    DeviceStorage& storage = *storages_[i];
    if (storage.is_pending()) continue;
    storage.past_ = {};
    forget(storage);
  }
}

void PendingWork::set_aside() {
  drop_finished();
  while (!storages_.empty()) forget(*storages_.back());
}

void PendingWork::watch(const std::shared_ptr<Outcome>& outcome, CheckMask checks) {
  if (!watched_.empty() && watched_.back().outcome == outcome) {
    watched_.back().checks |= checks;
    return;
  }
  std::erase_if(watched_, [](const Taint& one) {
    return one.outcome->is_settled() && !one.outcome->launch_failure() && !one.outcome->check_failure(one.checks);
  });
  watched_.push_back({outcome, checks});
}

void PendingWork::wait_for_checks(const Lock& lock) {
  Taints open;
  std::ranges::copy_if(watched_, std::back_inserter(open),
                       [](const Taint& one) { return one.checks != 0 && !one.outcome->is_settled(); });
  if (open.empty()) return;
  lock.while_released([&] {
    for (const Taint& one : open) one.outcome->settle();
  });
}

std::optional<Error> PendingWork::take_failure(bool unless_told_elsewhere) {
  std::optional<Error> first = std::exchange(failure_, std::nullopt);
  std::erase_if(watched_, [&](const Taint& one) {
    Outcome& outcome = *one.outcome;
    if (!outcome.is_settled()) return false;
    std::optional<Error> error =
        outcome.launch_failure() ? outcome.launch_failure() : outcome.check_failure(one.checks);
    if (error && !(unless_told_elsewhere && outcome.was_told()) && outcome.tell_this_thread() && !first)
      first = std::move(error);
    return true;
  });
  return first;
}

void PendingWork::raise_failure() {
  if (const std::optional<Error> error = take_failure()) throw Error(*error);
}

bool PendingWork::is_empty() const {
  const auto has_passed = [](const Taint& one) {
    return one.checks == 0 ||
           (one.outcome->is_settled() && (one.outcome->was_told() || !one.outcome->check_failure(one.checks)));
  };
  const auto is_launched = [](const auto& one) { return one->result != nullptr; };
  return storages_.empty() && !failure_ && std::ranges::all_of(checks_, is_launched) &&
         std::ranges::all_of(watched_, has_passed);
}

}  // namespace systolic::runtime
