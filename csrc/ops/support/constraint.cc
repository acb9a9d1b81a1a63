#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// `splits` has a dimension and an axis of the mesh for each.
Value constraint(const Value& x, int64_t mesh, const Dims& splits) {
  Sharding sharding;
  for (size_t i = 0; i + 1 < splits.size(); i += 2)
    sharding.splits.push_back({wrap_axis(splits[i], x.rank()), splits[i + 1]});
  return constrain(x, mesh, sharding);
}
const Lowering constraint_op{"constraint(Tensor x, int mesh, int[] splits) -> Tensor", constraint};

}  // namespace
}  // namespace systolic::ops
