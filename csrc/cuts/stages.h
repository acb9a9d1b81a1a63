// Cuts small work whose sizes keep changing off from large work whose sizes do not.
//
// generate() grows its token ids on both sides of the model, so each token's program is new. Comparing it with the
// last program of the same wiring shows which few nodes changed. Those run as small programs before and after, and
// the model in between is compiled once.
#pragma once

#include "base/lru.h"
#include "cuts/limits.h"
#include "ir/program.h"

namespace systolic::cuts {

// The positions of the instructions that one part of a program leaves behind.
using Piece = std::vector<size_t>;

class StageFinder {
 public:
  // The pieces to run first and second, before the rest. Empty if the program is better compiled whole.
  std::vector<Piece> find(const std::shared_ptr<const Program>& program, const Limits& limits);

  enum Stage : uint8_t { kBefore, kSteady, kAfter };

 private:
  struct Seen {
    std::shared_ptr<const Program> program;
    // By instruction. Empty if it was not cut.
    std::vector<Stage> stages;
  };
  Lru<uint64_t, Seen> by_wiring_;
};

}  // namespace systolic::cuts
