// From boolean masks to indices.
#pragma once

#include "ir/value.h"

namespace systolic::ops {

// How many elements are not zero. This runs pending work.
int64_t read_count(const Value& mask);

// The first `count` positions in the flattened mask that are not zero. Any that are missing are mask.numel().
Value nonzero_positions(const Value& mask, int64_t count);

// Positions in a flattened array of these sizes, as one vector of indices for each axis.
Values unravel(const Value& positions, const Dims& sizes);

// For counts [2, 0, 1], the vector [0, 0, 2]. `ends` is the running sum of the counts; the result has `total` elements.
Value owners(const Value& ends, int64_t total);

}  // namespace systolic::ops
