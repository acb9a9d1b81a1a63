// Finds where a list of tokens repeats itself, back to back.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace systolic::blocks {

// From `begin` to `end`, each token equals the one `period` later. It holds two periods or more, and may end inside
// one.
struct Repeat {
  size_t begin;
  size_t end;
  size_t period;

  size_t count() const { return (end - begin) / period; }
  // The tokens that need not be compiled.
  size_t saving() const { return (count() - 1) * period; }
  friend bool operator==(const Repeat&, const Repeat&) = default;
};

// The repeats of the one period that saves most, in order and apart. A period shorter than `shortest_period` is
// multiplied, and repeats that save less than `least_saving` are left out. It takes linear time.
std::vector<Repeat> best_repeats(std::span<const uint64_t> tokens, size_t shortest_period, size_t least_saving);

}  // namespace systolic::blocks
