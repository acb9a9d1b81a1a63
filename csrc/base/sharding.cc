#include "base/sharding.h"

namespace systolic {

Sharding Sharding::fitted(const Mesh& mesh, const Dims& shape) const {
  Sharding kept;
  Dims left = shape;
  for (const Split& split : splits) {
    int64_t& size = left[split.dimension];
    size = size > 0 && size % mesh.axes[split.mesh_axis] == 0 ? size / mesh.axes[split.mesh_axis] : 0;
    if (size > 0) kept.splits.push_back(split);
  }
  return kept;
}

Type Sharding::tile(const Mesh& mesh, Type whole) const {
  for (const auto& [dimension, axis] : splits) whole.shape[dimension] /= mesh.axes[axis];
  return whole;
}

Dims Sharding::tile_start(const Mesh& mesh, const Dims& shape, int64_t partition) const {
  const Dims strides = contiguous_strides(mesh.axes);
  Dims start = Dims::filled(shape.size(), 0);
  Dims left = shape;
  for (const auto& [dimension, axis] : splits) {
    left[dimension] /= mesh.axes[axis];
    start[dimension] += partition / strides[axis] % mesh.axes[axis] * left[dimension];
  }
  return start;
}

}  // namespace systolic
