// The draws that every random op starts from. Floats are float32 or float64.
#pragma once

#include "ops/support/arguments.h"

namespace systolic::ops {

// As many random bits for each element as its dtype has, as unsigned integers.
Value draw_bits(const Value& state, const Type& type);

// Uniform on [0, 1), evenly spaced.
Value unit_uniform(const Random& random, const Type& type);

// Uniform on (0, 1) and denser towards 0, so that its logarithm is finite and has a long tail.
Value open_uniform(const Value& state, const Type& type);

Value standard_normal(const Value& state, const Type& type);

// Never zero.
Value standard_exponential(const Value& state, const Type& type);

// True with probability p.
Value coin_flips(const Random& random, const Dims& shape, double p);

}  // namespace systolic::ops
