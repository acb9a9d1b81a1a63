#pragma once

#include <optional>

#include "ir/value.h"

namespace systolic::runtime {

// The elements of an integer or boolean array, in row-major order, if a few simple ops make it from numbers and from
// uploads that the host still has. Needs the Lock.
std::optional<std::vector<int64_t>> host_values(const Value& value);

// The same for a pending scalar that follows from small uploads, such as whether a mask is all ones. Reading it from
// the device would cut the step. Nothing if a check guards any of it.
std::optional<int64_t> host_answer(const Value& scalar);

}  // namespace systolic::runtime
