// The ops that XLA's partitioner is not trusted with, even where their splits ask for no communication.
//
// It has doubled the gradients of grouped convolutions, added a tile's padding in scatters and aborted on FFTs, and it
// gathers the batch of several other ops. Each device therefore runs such an op on its own tiles, out of its sight.
#pragma once

#include "base/platform.h"
#include "passes/dataflow/dataflow.h"

namespace systolic::partitioning {

// For a step of with_splits_assigned().
bool runs_per_tile(const Dataflow& flow, const Step& step);

// The results of that step, from `operands` that have the splits of its own.
Values run_per_tile(const Mesh& mesh, Platform platform, const Dataflow& flow, size_t position, Values operands);

// The step's primitive on other operands, with results of these types.
Values same_op(const Step& step, const Values& operands, const std::vector<Type>& types);

}  // namespace systolic::partitioning
