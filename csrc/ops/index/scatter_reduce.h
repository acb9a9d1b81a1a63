// The reductions that index_reduce, scatter_reduce and segment_reduce offer.
#pragma once

#include <functional>
#include <string_view>

#include "ir/reduce.h"

namespace systolic::ops {

// For "mean" that is Combiner::add, and the division is the caller's.
Combiner combiner_named(std::string_view reduction);

// Combines `updates` into `base` at places that the caller has fixed.
using Writer = std::function<Value(Combiner combiner, const Value& base, const Value& updates)>;

// `reduction` is "sum", "prod", "mean", "amax" or "amin". An element of x that is written to takes part only if
// `include_self`.
Value reduce_into(const Value& x, const Value& updates, std::string_view reduction, bool include_self,
                  const Writer& write);

}  // namespace systolic::ops
