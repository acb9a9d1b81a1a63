// Tells the compiler's passes which values are a sharded model's weights, which the graph alone does not show.
#pragma once

#include <optional>

#include "base/sharding.h"
#include "ir/value.h"

namespace systolic {

// How a product with a weight is shared out over a mesh.
struct WeightUse {
  // Whether the other operand's batch is split, so that each use gathers the weight.
  bool splits_batch = false;
  // How many of the mesh's leading axes split the batch.
  int64_t batch_axes = 0;
};

// A constraint to the sharding that the weight has already, with `use` after its attributes.
Value read_as_weight(const Value& weight, int64_t mesh, const Sharding& sharding, const WeightUse& use);
// Nothing for any other node.
std::optional<WeightUse> weight_use(Op op, std::span<const int64_t> words);
inline std::optional<WeightUse> weight_use(const Value& x) { return weight_use(x.op(), x.node()->attributes); }

}  // namespace systolic
