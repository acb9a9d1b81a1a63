#pragma once

#include "ir/value.h"

namespace systolic::ops {

// torch.linspace between two scalars of one floating or complex dtype.
Value evenly_spaced(const Value& start, const Value& end, int64_t steps);

}  // namespace systolic::ops
