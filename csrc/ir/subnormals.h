// Python numbers that are subnormal in their dtype. XLA's arithmetic takes them for zero, which would drop a guard such
// as log(p + 1e-40).
#pragma once

#include "ir/value.h"

namespace systolic {

// Whether x is a scalar that the host gave, and is subnormal.
bool is_subnormal_number(const Value& x);

// x, unless it is such a number. That becomes the smallest normal number of its sign.
Value at_least_normal(const Value& x);

// Such a number times kSubnormalScale, which is normal.
inline constexpr double kSubnormalScale = 0x1p64;
Value scaled_to_normal(const Value& x);

}  // namespace systolic
