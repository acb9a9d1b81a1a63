// Formulas on the sign, exponent and integer part of floats.
#pragma once

#include <cmath>

#include "ir/elementwise.h"

namespace systolic::ops {

// With the leading one, which is not stored: 24 for float32.
inline int significant_bits(DType dtype) { return 1 - std::ilogb(epsilon(dtype)); }

// The bits of a float as a signed integer.
inline Value float_bits(const Value& x) { return bitcast(x, signed_type(byte_width(x.dtype()))); }

// True for -0.0 too.
inline Value sign_bit(const Value& x) { return float_bits(x) < 0; }

inline Value copy_sign(const Value& magnitude, const Value& sign) {
  const Value size = abs(magnitude);
  return where(sign_bit(sign), -size, size);
}

inline Value round_to_zero(const Value& x) { return where(x < 0, ceil(x), floor(x)); }

inline Value is_infinite(const Value& x) { return eq(abs(x), highest(x.dtype())); }

}  // namespace systolic::ops
