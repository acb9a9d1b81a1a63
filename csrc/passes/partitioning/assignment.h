// Decides how every value of a program on a mesh is split. The compiled program and the estimate both follow it.
#pragma once

#include "passes/dataflow/dataflow.h"

namespace systolic::partitioning {

// Every op of the result has its operands split in a way that factors.h allows: of those near the splits that
// propagation wishes for, the one that sends the fewest bytes. An Op::constraint has no node there, and is one step of
// a route from one split to another.
Dataflow with_splits_assigned(const Program& placed);

}  // namespace systolic::partitioning
