// The splits that each primitive may run with.
//
// A factor, as Shardy calls it, is a set of dimensions of an op's arrays that run together. An op may run split along a
// factor if all of these are split alike and evenly, and each device then needs only its own tiles. Whatever is not
// listed here is whole when the op runs, so a new primitive is right on a mesh before it has a rule.
#pragma once

#include "passes/dataflow/dataflow.h"

namespace systolic::partitioning {

inline constexpr int64_t kNoFactor = -1;

struct Factors {
  // Each list has the factor of each dimension of one array. Along a factor that no result has, each device computes a
  // part of the results, such as some terms of a sum.
  std::vector<Dims> operands;
  std::vector<Dims> results;
  // By factor: the number of its tiles must divide this. It is 1 where the op needs the dimension whole, as a sort
  // does its axis. Such a factor only says that the result is best split again as the operand was.
  Dims sizes;
};

// For any step but a loop, a branch or a result. A reshape's are only its operand's dimensions; reshaped() gives the
// splits of its result.
Factors factors_of(const Dataflow& flow, size_t position);

// By step, whether its array follows from scalars and indices alone, as a causal mask does. Such an array is made anew
// in whichever splits a reader wants, and never sent.
std::vector<bool> find_generated(const Dataflow& flow);

}  // namespace systolic::partitioning
