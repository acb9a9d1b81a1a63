#pragma once

#include <utility>

#include "ir/reduce.h"

namespace systolic::ops {

// The largest (Combiner::max) or smallest (Combiner::min) element along `dim`, and the int64 index of its first
// occurrence. NaN beats every number.
std::pair<Value, Value> extreme_with_index(Combiner combiner, const Value& x, int64_t dim, bool keep);

}  // namespace systolic::ops
