#include "runtime/device.h"

#include <algorithm>

#include "runtime/runtime.h"
#include "runtime/taints.h"
#include "runtime/thread_id.h"
#include "runtime/trace_scope.h"
#include "runtime/transfers.h"

namespace systolic::runtime {

using cuts::Trigger;

PendingWork& Device::pending() {
  if (PendingWork* latest = pending_if_latest()) return *latest;
  const auto found = std::ranges::find(works_, this_thread_id(), &PendingWork::thread_id);
  if (found != works_.end()) return *(latest_work_ = found->get());
  std::erase_if(works_, [](const auto& work) { return work->has_ended() && work->is_empty(); });
  return *(latest_work_ = works_.emplace_back(std::make_shared<PendingWork>(*this)).get());
}

PendingWork* Device::pending_if_latest() const {
  return latest_work_ != nullptr && latest_work_->thread_id() == this_thread_id() ? latest_work_ : nullptr;
}

// A thread that has just been joined may not have ended yet, and which program runs must not depend on that.
void Device::run_ended_threads(const Lock& lock) {
  const uint64_t thread = this_thread_id();
  for (const auto& work : std::vector(works_)) {
    if (work->has_ended() && work->thread_id() + runtime_.limits.most_threads_pending < thread)
      work->report_from_outside(lock, Trigger::handovers);
  }
}

Computed Device::compute(const Lock& lock, const Value& value, Trigger trigger) {
  if (!value.is_computed()) pending().report(lock, trigger, value);
  return {value.node()->array, value.type()};
}

void Device::check_readable(const Array& array) {
  std::optional<Error> failure;
  {
    const Lock lock;
    PendingWork& work = pending();
    if (TraceScope::current() == nullptr) work.report(lock, Trigger::read_of_computed);
    work.wait_for_checks(lock);
    failure = work.take_failure();
  }
  const std::optional<Error> spoiled = array.taints ? failure_among(*array.taints) : std::nullopt;
  if (spoiled || failure) throw Error(spoiled ? *spoiled : *failure);
  if (array.lost) throw Error(*array.lost);
}

void Device::read(const Computed& value, void* destination) {
  const Span span("tpu::to_host");
  check_readable(*value.array);
  try {
    download(*this, *value.array, value.type, destination);
  } catch (const Error&) {
    // The launch that failed need not be reported a second time.
    const Lock lock;
    launcher_.wait_until(lock, 0);
    pending().take_failure();
    throw;
  }
}

void Device::end_op() {
  if (TraceScope::current() != nullptr) return;
  if (const EagerMode mode = runtime_.settings.eager_mode; mode != EagerMode::defer_and_fuse) {
    const Lock lock;
    pending().report(lock, Trigger::op_ends_in_eager_mode);
    if (mode == EagerMode::defer_never_and_launch_blocking) launcher_.wait_until(lock, 0);
    pending().raise_failure();
  }
  runtime_.events.deliver();
}

void Device::flush(Trigger trigger) {
  const Lock lock;
  pending().report(lock, trigger);
}

void Device::flush_all(Trigger trigger) {
  const Lock lock;
  report_to_all(lock, trigger);
}

void Device::report_to_all(const Lock& lock, Trigger trigger) {
  PendingWork& own = pending();
  own.report(lock, trigger);
  for (const auto& work : std::vector(works_)) {
    if (work.get() != &own) work->report_from_outside(lock, trigger);
  }
}

void Device::synchronize() {
  std::optional<Error> failure;
  {
    const Lock lock;
    report_to_all(lock, Trigger::synchronize);
    launcher_.wait_until(lock, 0);
    failure = pending().take_failure();
    for (const auto& work : works_) {
      if (!failure && work->has_ended()) failure = work->take_failure(/*unless_told_elsewhere=*/true);
    }
  }
  runtime_.events.deliver();
  if (failure) throw Error(*failure);
}

std::optional<Launches> Device::start() {
  std::optional<Launches> launches;
  {
    const Lock lock;
    if (TraceScope::current() != nullptr || !pending().may_start()) return std::nullopt;
    if (!pending().is_empty()) pending().report(lock, Trigger::poll);
    launches = launcher_.in_flight();
  }
  runtime_.events.deliver();
  return launches;
}

void Device::wait_for(const Launches& launches) {
  for (const auto& outcome : launches) outcome->settle();
  const Lock lock;
  pending().raise_failure();
}

bool Device::poll() {
  const Lock lock;
  pending().report(lock, Trigger::poll);
  if (!launcher_.is_idle()) return false;
  launcher_.wait_until(lock, 0);
  return true;
}

std::optional<Error> Device::finish() {
  const Lock lock;
  const std::vector works = works_;
  for (const auto& work : works) work->report_from_outside(lock, Trigger::exit);
  launcher_.wait_until(lock, 0);
  for (const auto& work : works) {
    if (std::optional<Error> failure = work->take_failure(/*unless_told_elsewhere=*/true)) return failure;
  }
  return std::nullopt;
}

}  // namespace systolic::runtime
