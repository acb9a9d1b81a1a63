#include "cuts/loop_detector.h"

#include <algorithm>
#include <bit>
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
    storage.first_used = window_.now;
    storage.first_use = use;
    storage.is_state = lasting;
    if (lasting) ++state_count_;
    return;
  }
  const bool comes_back = storage.is_state && use == storage.first_use && storage.written > storage.first_used;
  // Two like updates in a row, late in a long step, are no loop.
  const bool spans_window = window_.now - storage.first_used >= storage.first_used - window_start_;
  if (comes_back && spans_window && anchor_ == 0) anchor_ = storage.id;
  if (comes_back && anchor_ == storage.id) window_.iteration_end = last_state_write_;
}

void LoopDetector::add_op(uint64_t op, size_t pending_storages, size_t weight) {
  coming_.op = op;
  coming_.pending_storages = pending_storages;
  ops_.push_back(std::exchange(coming_, {}));
  window_.length = ops_.size();
  window_.weight += weight;
  window_.iteration_end.reset();
  ++window_.now;
}

void LoopDetector::wrote(StorageUse& given) {
  StorageUse& storage = own_view_of(given);
  storage.written = window_.now;
  if (storage.is_state && storage.first_used >= window_start_) last_state_write_ = window_.now;
}

void LoopDetector::restart() {
  window_ = {.now = window_.now + 1};
  window_start_ = window_.now;
  ops_.clear();
  if (!foreign_.empty()) foreign_.clear();
  coming_ = {};
  state_count_ = anchor_ = 0;
}

StorageUse& LoopDetector::own_view_of(StorageUse& storage) {
  if (storage.detector == id_) return storage;
  const uint64_t id = mix(storage.detector, storage.id);
  return foreign_.try_emplace(id, StorageUse{.id = id}).first->second;
}

void LoopDetector::look_for_period() {
  const size_t size = ops_.size();
  if (window_.planned_length != 0 || window_.weight < limits_.first_period_search || !std::has_single_bit(size)) return;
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
