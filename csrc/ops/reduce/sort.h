#pragma once

#include <utility>

#include "ir/value.h"

namespace systolic::ops {

// PyTorch's order: as `<`, with NaN after everything else.
Value sorts_before(const Value& a, const Value& b);

// x sorted stably along `dim`, and where each element came from, in counting_type().
std::pair<Value, Value> sort_with_indices(const Value& x, int64_t dim, bool descending = false);

}  // namespace systolic::ops
