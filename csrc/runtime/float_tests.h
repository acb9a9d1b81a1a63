// The ops on floats that round nothing, for host_values.h. A Grid holds each float as the bits of a double.
#pragma once

#include "ir/integers.h"

namespace systolic::runtime::float_tests {

// Subnormal numbers become 0, as they do in the device's comparisons.
integers::Grid grid_of(const Type& type, const char* bytes);

// Whether the node is a float, or tests floats, and evaluate() knows it.
bool can_evaluate(const Value& node);
integers::Grid evaluate(const Value& node, std::span<const integers::Grid* const> inputs);

}  // namespace systolic::runtime::float_tests
