#include "runtime/queue.h"

#include "base/hash.h"
#include "ir/structure.h"
#include "pjrt/placeholder.h"
#include "runtime/backend.h"
#include "runtime/buckets.h"
#include "runtime/dry_run.h"
#include "runtime/events.h"
#include "runtime/lock.h"
#include "runtime/recording.h"
#include "runtime/settings.h"
#include "runtime/stats.h"

namespace systolic::runtime {
namespace {

// Enough to keep the device busy while the host records the next step. Each one holds its outputs' memory.
constexpr size_t kLaunchesAhead = 3;
// Pending work keeps its uploaded batches alive.
constexpr int64_t kMostUploadedBytes = int64_t{1} << 30;

// Takes the front of a deque that the Lock guards, unless only `keep` items are left.
template <class Item>
std::optional<Item> pop_beyond(std::deque<Item>& items, size_t keep) {
  const Lock lock;
  if (items.size() <= keep) return std::nullopt;
  std::optional<Item> front = std::move(items.front());
  items.pop_front();
  return front;
}

}  // namespace

void Queue::begin_op(uint64_t op, std::span<const Use> uses, size_t weight) {
  if (Recording::current() != nullptr) return;
  // After a cut, the op is announced again as the first of the next window.
  while (true) {
    for (const Use& use : uses) {
      const Value& contents = use.cell->contents();
      rhythm_.touch(use.cell->footprint, mix(op, use.manner),
                    use.is_parameter || (contents.defined() && contents.is_computed()));
    }
    const std::optional<Tick> last = rhythm_.begin_op(op, pending_.size(), weight);
    if (!last) return;
    run(*last, {});
  }
}

void Queue::add_check(Check check) {
  if (Recording* recording = Recording::current()) return recording->checks.push_back(std::move(check));
  check.recorded = rhythm_.now();
  checks_.push_back(std::move(check));
}

Value Queue::upload(const Type& type, const void* data) {
  if (!rhythm_.is_idle()) uploaded_bytes_ += type.bytes();
  if (uploaded_bytes_ > kMostUploadedBytes) flush();
  memory_.reserve("a tensor", type.bytes());
  if (dry_run::is_on() && dry_run::is_large(type)) return buffer_value(type, pjrt::placeholder(memory_.device, type));
  const Span span("tpu::to_device");
  return buffer_value(type, client().upload(memory_.device, type, data));
}

std::shared_ptr<pjrt::Buffer> Queue::compute(const Value& value) {
  if (!value.is_computed()) run(Rhythm::kEverything, value);
  return refit(memory_.device, *value.node(), value.shape());
}

void Queue::flush() { run(Rhythm::kEverything, {}); }

void Queue::note_write(Cell& cell) {
  if (Recording::current() != nullptr) return;
  rhythm_.wrote(cell.footprint);
  if (!cell.contents_.defined() || cell.contents_.is_computed()) {
    forget(cell);
  } else if (cell.pending_index_ == Cell::kNotPending) {
    cell.pending_index_ = pending_.size();
    pending_.push_back(&cell);
  }
}

void Queue::forget(Cell& cell) {
  if (cell.pending_index_ == Cell::kNotPending) return;
  pending_.back()->pending_index_ = cell.pending_index_;
  pending_[cell.pending_index_] = pending_.back();
  pending_.pop_back();
  cell.pending_index_ = Cell::kNotPending;
}

void Queue::run(Tick last, const Value& wanted) {
  Recording::refuse_host_read();
  rhythm_.restart();
  uploaded_bytes_ = 0;
  // The cells leave the list whatever happens. After a failure they keep their Values and are computed if they are
  // ever read, so one bad op cannot make every later program fail.
  Values roots;
  std::vector<Succession> successions;
  for (size_t i = pending_.size(); i-- > 0;) {
    Cell& cell = *pending_[i];
    if (cell.footprint.written > last) continue;
    roots.push_back(cell.contents_);
    if (cell.last_buffer_ != 0) successions.push_back({cell.last_buffer_, cell.contents_});
    forget(cell);
  }
  if (wanted.defined()) roots.push_back(wanted);
  // Threads may have raced to record these, so they are ordered by what they are before when they came.
  const auto nature = [](const Value& value) { return std::pair(value.node()->lineage, value.node()->serial); };
  std::ranges::sort(roots, {}, nature);
  std::ranges::sort(successions, {},
                    [&](const Succession& one) { return std::pair(one.buffer_serial, nature(one.successor)); });

  const auto later = std::ranges::find_if(checks_, [&](const Check& one) { return one.recorded > last; });
  std::vector<Check> checks(std::make_move_iterator(checks_.begin()), std::make_move_iterator(later));
  checks_.erase(checks_.begin(), later);
  if (!checks.empty()) {
    Values excesses;
    for (Check& one : checks) excesses.push_back(std::move(one.excess));
    roots.push_back(stack(excesses, 0));
  }

  has_launched_ = true;
  try {
    launcher_.compute(roots, successions);
    // Zeros that stand in for real values prove nothing.
    if (!checks.empty() && !dry_run::is_on()) verdicts_.emplace_back(std::move(checks), compute(roots.back()));
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupt) {
      // The work that they guard can still be read.
      for (int64_t i = 0; i < std::ssize(checks); ++i) checks[i].excess = slice_at(roots.back(), 0, i);
      checks_.insert(checks_.begin(), checks.begin(), checks.end());
      throw;
    }
    if (!wanted.defined() || roots.size() == 1) throw;
    launcher_.compute({wanted}, {});
  }
}

void Queue::end_op() {
  if (Recording::current() != nullptr) return;
  const EagerMode mode = settings().eager_mode;
  if (mode == EagerMode::defer_never_and_launch_blocking) return synchronize();
  if (mode == EagerMode::defer_never) {
    const Lock lock;
    flush();
  }
  if (has_launched_.load(std::memory_order_relaxed) && has_launched_.exchange(false)) wait_until(kLaunchesAhead);
  deliver_events();
}

void Queue::download(const pjrt::Buffer& buffer, void* destination) {
  const Span span("tpu::to_host");
  if (Recording::current() == nullptr) {
    // The buffer may be older than a bad index, which raises at the next read of any tensor.
    const Lock lock;
    if (!checks_.empty()) flush();
  }
  read_verdicts(0);
  raise_failure();
  if (buffer.type().bytes() > 0) buffer.download(destination);
  const Lock lock;
  report(HostRead{buffer.type().bytes()});
  ++stats().host_reads;
  stats().bytes_to_host += buffer.type().bytes();
}

void Queue::synchronize() {
  {
    const Lock lock;
    flush();
  }
  wait_until(0);
  deliver_events();
  raise_failure();
}

bool Queue::flush_and_poll() {
  const Lock lock;
  flush();
  return std::ranges::all_of(launcher_.in_flight, [](const auto& done) { return done->is_ready(); });
}

void Queue::wait_until(size_t launches) {
  while (const auto done = pop_beyond(launcher_.in_flight, launches)) {
    try {
      const Span span("tpu::wait");
      (*done)->wait();
    } catch (const Error& error) {
      keep_failure(error);
    }
  }
  read_verdicts(launches);
}

void Queue::read_verdicts(size_t unread) {
  while (const auto verdicts = pop_beyond(verdicts_, unread)) {
    if (const std::optional<Error> error = verdicts->first_failure()) keep_failure(*error);
  }
}

void Queue::keep_failure(const Error& error) {
  const Lock lock;
  if (!failure_) failure_ = error;
}

void Queue::raise_failure() {
  const Lock lock;
  if (failure_) throw *std::exchange(failure_, std::nullopt);
}

}  // namespace systolic::runtime
