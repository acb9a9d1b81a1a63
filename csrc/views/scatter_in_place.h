#pragma once

#include "ir/value.h"

namespace systolic::views {

// dynamic_update_slice(x, block, starts). If the block is that same part of x with some rows scattered into it, as
// `cache[layer].index_copy_(...)` gives, they are scattered straight into x. XLA would copy the part out and back.
Value write_block(const Value& x, const Value& block, const Values& starts);

}  // namespace systolic::views
