// Makes a sharded model run as FSDP does. Left to itself, XLA keeps each weight in parts and gives every device the
// whole batch. So the result of each product or lookup with such a weight is constrained to have its batch split.
#pragma once

#include "ir/program.h"

namespace systolic::tuning {

// The result has the same placement, and none of the marks of ir/weights.h.
Program with_split_batches(const Program& program);

}  // namespace systolic::tuning
