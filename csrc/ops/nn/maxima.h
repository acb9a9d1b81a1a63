// How every max pool picks its indices and sends its gradient back.
#pragma once

#include "ops/nn/spatial.h"

namespace systolic::ops {

// For each element of x, its position within the last `spatial` axes.
Value plane_positions(const Type& x, int64_t spatial);

// Combines each of `values` into an array of zeros at its position within the last `spatial` axes.
Value scatter_to_positions(Combiner combiner, const Type& result, const Value& positions, const Value& values,
                           int64_t spatial);

}  // namespace systolic::ops
