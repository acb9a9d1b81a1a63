#pragma once

#include "ir/value.h"

namespace systolic::ops {

enum class Side : uint8_t { left, right };

// Where each of `values` would go in the last axis of `sorted`: before its equals, or after them. `sorted` is a vector,
// or has the sizes of `values` on its other axes.
Value insertion_points(const Value& sorted, const Value& values, Side side);

}  // namespace systolic::ops
