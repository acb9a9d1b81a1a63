#include "passes/blocks/repeats.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

namespace systolic::blocks {
namespace {

// Single tokens recur all through a layer. Runs this long mostly occur once in it.
constexpr size_t kWindow = 24;
constexpr size_t kPeriodsTried = 32;

// The commonest distances from a window of tokens to its next occurrence, shortest first.
std::vector<size_t> likely_periods(std::span<const uint64_t> tokens) {
  constexpr uint64_t kBase = 0x100000001b3ULL;
  uint64_t weight_of_oldest = 1;
  for (size_t i = 0; i < kWindow; ++i) weight_of_oldest *= kBase;

  std::unordered_map<uint64_t, size_t> last_seen;
  std::map<size_t, size_t> counts;
  uint64_t window = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    window = window * kBase + tokens[i] - (i < kWindow ? 0 : tokens[i - kWindow] * weight_of_oldest);
    const auto [entry, is_new] = last_seen.try_emplace(window, i);
    if (!is_new) ++counts[i - std::exchange(entry->second, i)];
  }
  std::vector<size_t> periods;
  for (const auto& [distance, count] : counts) periods.push_back(distance);
  std::ranges::stable_sort(periods, std::greater{}, [&](size_t distance) { return counts[distance]; });
  periods.resize(std::min(periods.size(), kPeriodsTried));
  std::ranges::sort(periods);
  return periods;
}

std::vector<Repeat> repeats_with(std::span<const uint64_t> tokens, size_t period, size_t least_saving) {
  std::vector<Repeat> repeats;
  size_t begin = 0;
  while (begin + 2 * period <= tokens.size()) {
    size_t matched = begin;
    while (matched + period < tokens.size() && tokens[matched] == tokens[matched + period]) ++matched;
    const Repeat repeat{begin, matched + period, period};
    const bool counts = repeat.count() >= 2 && repeat.saving() >= least_saving;
    if (counts) repeats.push_back(repeat);
    begin = counts ? repeat.end : matched + 1;
  }
  return repeats;
}

}  // namespace

std::vector<Repeat> best_repeats(std::span<const uint64_t> tokens, size_t shortest_period, size_t least_saving) {
  std::vector<Repeat> best;
  size_t best_saving = 0;
  for (const size_t period : likely_periods(tokens)) {
    const size_t multiple = (shortest_period + period - 1) / period * period;
    std::vector<Repeat> repeats = repeats_with(tokens, multiple, least_saving);
    size_t saving = 0;
    for (const Repeat& repeat : repeats) saving += repeat.saving();
    if (saving <= best_saving) continue;
    best_saving = saving;
    best = std::move(repeats);
  }
  return best;
}

}  // namespace systolic::blocks
