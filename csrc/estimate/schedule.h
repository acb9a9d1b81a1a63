// The order in which a function's kernels run, and when each array takes memory.
#pragma once

#include <map>

#include "estimate/fusion.h"

namespace systolic::estimate {

// A moment is a kernel's position in the order. Both ends are included.
struct Lifetime {
  size_t array;
  int64_t first;
  int64_t last;
  int64_t bytes;
};

struct Schedule {
  Fused fused;
  // Of the arrays in HBM, without the inputs and the outputs that are written over those.
  std::vector<Lifetime> lifetimes;
  // By array.
  std::vector<bool> is_on_chip = {};
  // The most that is in use at once, with what the bodies of loops need.
  int64_t peak_bytes = 0;
  int64_t peak_moment = 0;
  // By the step that has them.
  std::map<size_t, std::vector<Schedule>> bodies = {};
};

// Like XLA, it tries several orders and keeps the one that needs the least memory.
Schedule schedule_of(const Dataflow& flow);

// Of a loop or a branch: the body that needs the most memory.
size_t largest_body(const std::vector<Schedule>& bodies);

}  // namespace systolic::estimate
