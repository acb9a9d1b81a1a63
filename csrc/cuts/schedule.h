// Decides how a program runs that has no executable: as it is, padded, or in pieces.
#pragma once

#include "cuts/buckets.h"
#include "cuts/glue.h"
#include "cuts/reason.h"
#include "cuts/stages.h"

namespace systolic::cuts {

// What one device's earlier programs have shown. Sizes that differ between two devices have not changed on either.
struct History {
  GlueFinder glue;
  StageFinder stages;
  BucketPolicy buckets;
};

struct Freedom {
  bool may_cut;
  bool may_pad;
  // A piece of glue has any size, so one that recurs is no sign of a fixed one.
  bool is_glue = false;
};

struct Schedule {
  // If there are any, they run in order, and what is left of the program is then scheduled anew.
  std::vector<Piece> pieces;
  Reason reason_for_pieces = Reason::changing_sizes;
  Padding padding = {};
};

// It depends on nothing but its arguments, and adds the program to the history.
Schedule split(const std::shared_ptr<const Program>& program, Freedom freedom, History& history, const Limits& limits);

}  // namespace systolic::cuts
