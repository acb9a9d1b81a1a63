#pragma once

#include "ir/value.h"

namespace systolic::ops {

// The p-norm over `axes`, real and in the dtype that the CPU computes in.
Value vector_norm(const Value& x, double p, const Dims& axes, bool keep = false);

// x with every slice along `axis` scaled down to a p-norm of at most `max_norm`.
Value renormalized(const Value& x, double p, int64_t axis, double max_norm);

}  // namespace systolic::ops
