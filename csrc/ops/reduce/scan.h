#pragma once

#include "ir/reduce.h"

namespace systolic::ops {

// Each element combined with all those before it along `dim`.
Value cumulative(Combiner combiner, const Value& x, int64_t dim);

}  // namespace systolic::ops
