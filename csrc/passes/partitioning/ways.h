// The ways in which one op can run on a mesh.
#pragma once

#include "passes/dataflow/dataflow.h"

namespace systolic::partitioning {

// Splits under which each device computes its tiles of the results, or its parts of them, from its tiles of the
// operands.
struct Way {
  std::vector<Splits> operands;
  std::vector<Splits> results;
  Dims partial_axes;
};

// The ways that keep as much as they can of the `given` splits, of which there is one for each operand and result.
// Where those disagree, each way favours other arrays. The first favours the results, and there is always one.
std::vector<Way> ways_near(const Mesh& mesh, const Dataflow& flow, size_t position, const Way& given);

}  // namespace systolic::partitioning
