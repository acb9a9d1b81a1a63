// Matrix products as ATen defines them, for every lowering that needs one.
#pragma once

#include "ir/value.h"

namespace systolic::ops {

// [batch..., m, k] times [batch..., k, n] at the user's matmul precision. Integers wrap around exactly as on the CPU.
// Narrow floats give float32, so that the caller can add to the product before rounding it once.
Value wide_matmul(const Value& a, const Value& b);
inline Value matmul(const Value& a, const Value& b) { return wide_matmul(a, b).to(a.dtype()); }

}  // namespace systolic::ops
