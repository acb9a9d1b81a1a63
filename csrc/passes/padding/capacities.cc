#include "passes/padding/capacities.h"

#include <bit>

namespace systolic::padding {
namespace {

// Indices are int32.
constexpr int64_t kLargestSize = int64_t{1} << 30;
constexpr size_t kMostCombinations = 16;

int64_t power_of_two_above(int64_t size) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(size, 1, kLargestSize))));
}

bool fits_in(const std::vector<int64_t>& buckets, const std::vector<int64_t>& others) {
  return std::ranges::equal(buckets, others, std::less_equal{});
}

}  // namespace

std::vector<int64_t> buckets_of(const Symbols& symbols, int64_t least_capacity) {
  std::set<std::pair<int64_t, int64_t>> known;
  for (const Symbol& symbol : symbols) known.emplace(symbol.size.first, symbol.size.value);
  std::vector<int64_t> buckets(symbols.size(), 1);
  for (const auto& [size, largest, is_length] : symbols) {
    if (!is_length) continue;
    // A batch that is sometimes short never needs more room than it had at first.
    const int64_t least = largest > size.first ? least_capacity : std::min(least_capacity, power_of_two_above(largest));
    int64_t& bucket = buckets[size.symbol] = std::max(least, power_of_two_above(size.value));
    // A cache of n and its successor of n + 1 change bucket together, or the step between would be a program of its
    // own.
    for (int64_t ahead = 1; ahead <= 3 && known.contains({size.first + ahead, size.value + ahead}); ++ahead) {
      if (size.value + ahead > bucket && (size.value == bucket || bucket <= least_capacity)) bucket *= 2;
    }
  }
  return buckets;
}

std::vector<int64_t> BucketChooser::choose(const Symbols& symbols, int64_t least_capacity) {
  std::vector<int64_t> buckets = buckets_of(symbols, least_capacity);
  // Symbols are numbered anew when one splits.
  if (!seen_.empty() && seen_.begin()->size() != buckets.size()) seen_.clear();
  if (!is_crowded_ && seen_.insert(buckets).second) is_crowded_ = has_too_many_combinations();
  if (!is_crowded_) return buckets;
  if (!fits_in(buckets, roomy_)) {
    for (const auto& [size, largest, is_length] : symbols) {
      if (is_length) buckets[size.symbol] = std::max(buckets[size.symbol], power_of_two_above(largest + largest / 2));
    }
    roomy_ = std::move(buckets);
  }
  return roomy_;
}

bool BucketChooser::has_too_many_combinations() const {
  // Sizes that rise and fall together leave the combinations in order.
  if (std::ranges::adjacent_find(seen_, std::not_fn(fits_in)) == seen_.end()) return false;
  std::set<std::vector<int64_t>> courses;
  for (size_t symbol = 0; symbol < seen_.begin()->size(); ++symbol) {
    std::vector<int64_t> course;
    for (const std::vector<int64_t>& buckets : seen_) course.push_back(buckets[symbol]);
    courses.insert(course);
  }
  size_t combinations = 1;
  for (const std::vector<int64_t>& course : courses) {
    combinations *= std::set(course.begin(), course.end()).size();
    if (combinations > kMostCombinations) return true;
  }
  return seen_.size() > kMostCombinations / 2;
}

}  // namespace systolic::padding
