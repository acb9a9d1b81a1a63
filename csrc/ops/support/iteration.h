#pragma once

#include "ops/support/lowering.h"

namespace systolic::ops {

// Repeats `step` on each element of the state for as long as `goes_on` holds for that element, so that no result
// depends on its neighbours. The arrays broadcast together. `step` is told which round it is, as an int32 from 0.
Values iterate_each(const Values& state, const std::function<Value(const Value& round, const Values&)>& goes_on,
                    const std::function<Values(const Value& round, const Values&)>& step);

}  // namespace systolic::ops
