// How each value of a program on a mesh is likely to be split. Like Shardy, it carries what is known along factors, in
// both directions, and through the ops that only pass values on before it does through products and
// broadcasts.
#pragma once

#include <unordered_map>

#include "estimate/dataflow.h"

namespace systolic::estimate {

// For each dimension, the axes of the mesh that split it, the major one first.
using Splits = std::vector<Dims>;

Splits splits_of(const Sharding& sharding, int64_t rank);

// It has every step that has a value, also in the bodies of loops. `outputs` are what XLA chose.
std::unordered_map<const Step*, Splits> propagate(const Dataflow& flow, const Placement& placement,
                                                  const std::vector<Sharding>& outputs);

}  // namespace systolic::estimate
