// Runs work whose very list of ops keeps changing as small programs, which do not.
//
// A loop over the experts that have tokens, or a batch joined from any number of pieces, gives a new program nearly
// every time. But all are made of the same few kinds of op, and that is how they are recognised.
#pragma once

#include <deque>
#include <set>

#include "cuts/stages.h"

namespace systolic::cuts {

// A concatenation of this many operands, in glue, runs as one write for each.
constexpr size_t kLeastOperandsWritten = 3;

class GlueFinder {
 public:
  // Pieces of one instruction each, in order. Empty if the program is no glue.
  std::vector<Piece> find(const Program& program, const Limits& limits);

 private:
  struct Trend {
    // The hashes and wirings of the latest programs, newest first.
    std::deque<uint64_t> programs;
    std::deque<uint64_t> wirings;
    bool keeps_changing = false;

    bool is_glue(const Program& program, size_t least_wirings, const Limits& limits);
  };
  // The programs that have the same kinds of op.
  struct Family {
    // The numbers of operands that concatenations have had in all of them.
    std::set<size_t> fixed_operand_counts;
    // Programs with other concatenations are cut only up to those, since the rest may be a steady model.
    Trend with_ragged_joins;
    Trend without;
  };

  Lru<uint64_t, Family> families_;
  // Whether the next program is what is left after ragged joins.
  bool expects_rest_ = false;
};

}  // namespace systolic::cuts
