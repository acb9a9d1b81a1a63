#include "cuts/loop_detector.h"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "base/hash.h"

namespace systolic::cuts {
namespace {

struct Repetition {
  size_t period;
  size_t length;
};

// The longest tail that is at least half of the sequence and repeats at least twice. Linear, by the prefix function.
template <class At>
std::optional<Repetition> repeating_tail(size_t size, At from_end) {
  std::vector<size_t> border(size, 0);
  std::optional<Repetition> found;
  for (size_t i = 1; i < size; ++i) {
    size_t matched = border[i - 1];
    while (matched > 0 && from_end(i) != from_end(matched)) matched = border[matched - 1];
    border[i] = matched + (from_end(i) == from_end(matched) ? 1 : 0);
    const size_t length = i + 1;
    if (2 * length >= size && 2 * border[i] >= length) found = {length - border[i], length};
  }
  return found;
}

}  // namespace

void LoopDetector::touch(StorageUse& given, uint64_t use, bool lasting) {
  StorageUse& storage = own_view_of(given);
  if (storage.born < coming_.storage_born) {
    coming_.storage = storage.id;
    coming_.storage_born = storage.born;
  }
  if (storage.first_used < window_start_) {
    storage.first_used = storage.last_used = window_.now;
    storage.first_use = use;
    storage.interval = 0;
    storage.is_state = lasting;
    if (lasting) ++state_count_;
    return;
  }
  if (!storage.is_state || use != storage.first_use) return;
  if (const size_t interval = window_.now - std::exchange(storage.last_used, window_.now); interval != 0) {
    storage.even_intervals = std::exchange(storage.interval, interval) == interval ? storage.even_intervals + 1 : 1;
    if (storage.even_intervals >= 2 && interval > suggested_.period) suggested_ = {interval, storage.even_intervals};
  }
  // Autograd adds to one gradient again and again, and no iteration ends within its pass.
  const bool comes_back = storage.written > storage.first_used && last_op_outside_backward_ >= storage.first_used;
  // Two like updates in a row, late in a long step, are no loop.
  const bool spans_window = window_.now - storage.first_used >= storage.first_used - window_start_;
  if (comes_back && spans_window && anchor_ == 0) anchor_ = storage.id;
  if (comes_back && anchor_ == storage.id) window_.iteration_end = last_state_write_;
}

void LoopDetector::announce(uint64_t op, OpKind kind) {
  coming_.op = op;
  coming_.kind = kind;
  const TrainingStep* step = steps_.current();
  if (kind == OpKind::forward && step != nullptr && step->final_backward >= window_start_)
    window_.backward_end = std::max(step->last_op, last_state_write_);
  if (!period_.empty()) follow_period();
  if (window_.planned_length == 0 && suggested_.period != 0) try_suggestion();
  if (window_.planned_length == 0) search_for_period();
}

void LoopDetector::add_op(size_t pending_storages, size_t weight, uint64_t serial) {
  steps_.add_op(coming_.op, coming_.kind, {window_.now + 1, serial});
  if (coming_.kind != OpKind::plain) last_autograd_op_ = window_.now;
  if (!is_backward(coming_.kind)) last_op_outside_backward_ = window_.now;
  suggested_ = {};
  coming_.pending_storages = pending_storages;
  ops_.push_back(std::exchange(coming_, {}));
  window_.length = ops_.size();
  window_.weight += weight;
  window_.iteration_end.reset();
  window_.backward_end.reset();
  ++window_.now;
}

void LoopDetector::wrote(StorageUse& given) {
  StorageUse& storage = own_view_of(given);
  storage.written = window_.now;
  if (storage.is_state && storage.first_used >= window_start_) last_state_write_ = window_.now;
}

void LoopDetector::restart(const Cut& cut) {
  if (cut.reason != Reason::loop_period) period_.clear();
  steps_.restart(cut.last);
  window_ = {.now = window_.now + 1};
  window_start_ = window_.now;
  ops_.clear();
  if (!foreign_.empty()) foreign_.clear();
  coming_ = {};
  suggested_ = {};
  state_count_ = anchor_ = refused_period_ = 0;
}

StorageUse& LoopDetector::own_view_of(StorageUse& storage) {
  if (storage.detector == id_) return storage;
  const uint64_t id = mix(storage.detector, storage.id);
  return foreign_.try_emplace(id, StorageUse{.id = id}).first->second;
}

void LoopDetector::follow_period() {
  const size_t size = ops_.size();
  if (size < period_.size()) {
    if (period_[size] == coming_.op) return;
    // The loop is over. What follows it, such as a stack of its results, depends on its count, so it runs apart.
    period_.clear();
    if (window_.weight < limits_.shortest_window) return;
  }
  window_.planned_length = size;
  window_.is_periodic = true;
}

void LoopDetector::try_suggestion() {
  const auto [period, repeats] = suggested_;
  if (anchor_ != 0 || (period == refused_period_ && window_.now < refused_at_ + period)) return;
  const bool is_differentiated = last_autograd_op_ + period >= window_.now;
  if (repeats < (is_differentiated ? limits_.repeats_in_autograd : 2) || 2 * period > ops_.size()) return;
  if (period * window_.weight < limits_.shortest_period * ops_.size()) return;
  const auto last = std::span(ops_).last(period);
  const auto before = std::span(ops_).last(2 * period).first(period);
  if (!std::ranges::equal(last, before, {}, &Entry::op, &Entry::op) || !reuses_storages(period)) {
    refused_period_ = period;
    refused_at_ = window_.now;
    return;
  }
  period_.resize(period);
  std::ranges::transform(last, period_.begin(), &Entry::op);
  window_.planned_length = ops_.size();
  window_.is_periodic = true;
}

void LoopDetector::search_for_period() {
  const size_t size = ops_.size();
  if (window_.weight < limits_.first_period_search || !std::has_single_bit(size)) return;
  const bool is_overgrown = window_.weight >= limits_.longest_window + limits_.ops_per_state * state_count_;
  const auto tail = repeating_tail(size, [&](size_t i) { return ops_[size - 1 - i].op; });
  if (!tail) {
    if (is_overgrown) window_.planned_length = size;
    return;
  }
  if (!is_overgrown && !reuses_storages(tail->period)) return;
  window_.is_periodic = true;
  // A window that repeats from its start keeps its phase. Otherwise the best place is where least is alive.
  size_t phase = 0;
  if (tail->length < size) {
    const auto last_period = ops_.end() - static_cast<int64_t>(tail->period);
    phase = std::ranges::min_element(last_period, ops_.end(), {}, &Entry::pending_storages) - ops_.begin();
  }
  window_.planned_length = size + (tail->period - (size - phase) % tail->period) % tail->period;
}

bool LoopDetector::reuses_storages(size_t period) const {
  const OpIndex two_periods_ago = window_.now - 2 * period;
  size_t same = 0;
  size_t different = 0;
  for (size_t i = ops_.size() - period; i < ops_.size(); ++i) {
    const Entry& earlier = ops_[i - period];
    // What was born during these periods (a fresh batch, the last result) says nothing.
    if (ops_[i].storage_born < two_periods_ago) {
      ++(earlier.storage == ops_[i].storage ? same : different);
    }
  }
  // After a compiled graph, the few ops that fill an optimizer's new state are most of the ops but little of the work.
  return 4 * different <= same && (same > 0 || window_.weight < 2 * ops_.size());
}

}  // namespace systolic::cuts
