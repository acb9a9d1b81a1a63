#pragma once

#include "estimate/dataflow.h"

namespace systolic::estimate {

// What one device of a mesh runs: the same ops on tiles, and a collective wherever an op needs an operand split in
// another way, or sums over a split dimension. `outputs` are what XLA chose.
Dataflow partitioned(const Dataflow& flow, const Placement& placement, const std::vector<Sharding>& outputs);

}  // namespace systolic::estimate
