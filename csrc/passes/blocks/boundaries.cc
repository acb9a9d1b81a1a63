#include "passes/blocks/boundaries.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>
#include <unordered_map>

#include "passes/blocks/repeats.h"

namespace systolic::blocks {
namespace {

// Each level reads all steps once. A step of training takes four: forward, backward, clipping and the updates.
constexpr int kDeepestSearch = 16;
// Cutting inside a block adds launches to all its repeats, so it must save this many smallest blocks.
constexpr size_t kBlocksSavedInside = 4;

class Search {
 public:
  Search(const Listing& listing, size_t smallest_block) : listing_(listing), smallest_block_(smallest_block) {}

  // The boundaries between `begin` and `end`, and those two.
  std::set<size_t> cut(size_t begin, size_t end, int depth, bool is_in_block) const {
    std::set<size_t> boundaries{begin, end};
    const std::span tokens = std::span(listing_.tokens()).subspan(begin, end - begin);
    const size_t least_saving = smallest_block_ * (is_in_block ? kBlocksSavedInside : 1);
    const std::vector<Repeat> repeats =
        depth < kDeepestSearch ? best_repeats(tokens, smallest_block_, least_saving) : std::vector<Repeat>{};
    if (repeats.empty()) {
      // An optimizer's first step differs from the later ones, and must not take its neighbours' pieces with it.
      for (const size_t edge : listing_.stretch_edges()) {
        if (!is_in_block && begin < edge && edge < end) boundaries.insert(edge);
      }
      return boundaries;
    }
    size_t done = begin;
    for (const Repeat& found : repeats) {
      const Repeat repeat = aligned({begin + found.begin, begin + found.end, found.period});
      boundaries.merge(cut(done, repeat.begin, depth + 1, is_in_block));
      for (const size_t inner : cut(repeat.begin, repeat.begin + repeat.period, depth + 1, true)) {
        for (size_t i = 0; i < repeat.count(); ++i) boundaries.insert(inner + i * repeat.period);
      }
      done = repeat.begin + repeat.count() * repeat.period;
    }
    boundaries.merge(cut(done, end, depth + 1, is_in_block));
    return boundaries;
  }

 private:
  // Moves a repeat's start to where the fewest bytes pass from one block to the next, which is between two layers.
  Repeat aligned(Repeat repeat) const {
    const size_t period = repeat.period;
    const size_t middle = repeat.begin + (repeat.count() / 2) * period;
    // What is read more than a period later is stored wherever the cut is.
    std::unordered_map<int64_t, size_t> last_readers;
    for (size_t step = middle; step < middle + period; ++step) {
      for (const int64_t input : listing_.at(listing_.steps()[step]).inputs) {
        const int64_t base = listing_.base_of(input);
        const int64_t source = listing_.step_of(base);
        if (source >= 0 && !listing_.is_view(base) && step - source <= period) last_readers[base] = step;
      }
    }
    std::vector<int64_t> crossing(2 * period + 1);
    for (const auto& [base, reader] : last_readers) {
      const int64_t bytes = listing_.at(base).type.bytes() + kBytesWorthABuffer;
      crossing[listing_.step_of(base) + 1 + period - middle] += bytes;
      crossing[reader + 1 + period - middle] -= bytes;
    }
    std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
    // Ties go by the tokens, so that a block is the same in every program that has it.
    const auto cost = [&](size_t offset) {
      return std::tuple(crossing[offset] + crossing[offset + period], listing_.tokens()[middle + offset],
                        listing_.tokens()[middle + offset - 1]);
    };
    repeat.begin += std::ranges::min(std::views::iota(size_t{0}, period), {}, cost);
    return repeat;
  }

  static constexpr int64_t kBytesWorthABuffer = 1024;

  const Listing& listing_;
  size_t smallest_block_;
};

}  // namespace

std::vector<size_t> find_boundaries(const Listing& listing, size_t smallest_block) {
  const std::set<size_t> boundaries = Search(listing, smallest_block).cut(0, listing.steps().size(), 0, false);
  return {boundaries.begin(), boundaries.end()};
}

}  // namespace systolic::blocks
