#pragma once

#include <optional>

#include "ir/value.h"
#include "runtime/lock.h"

namespace systolic::runtime {

class Device;

// The elements of an integer or boolean array, in row-major order, if a few simple ops make it from numbers and from
// uploads that the host still has. Needs the Lock.
std::optional<std::vector<int64_t>> host_values(const Value& value);

// The same for a few pending integers that would cut a step if they were read from the device, such as whether a mask
// is all ones. Where next to nothing else is pending they may also follow from small computed arrays, which are then
// fetched: whether a loss is NaN takes no program of its own. Floats are only compared, never computed with.
// Nothing if a check guards any of it. It counts its answers.
std::optional<std::vector<int64_t>> host_answer(const Lock& lock, Device& device, const Value& value);

}  // namespace systolic::runtime
