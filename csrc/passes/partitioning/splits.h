// Arithmetic on the ways in which an array can be split over a mesh. Every split divides its dimension evenly.
#pragma once

#include "passes/dataflow/dataflow.h"

namespace systolic::partitioning {

Splits splits_of(const Sharding& sharding, int64_t rank);
Sharding sharding_of(const Splits& splits);

// All the axes that split the array.
Dims joined(const Splits& splits);
inline int64_t devices_along(const Mesh& mesh, const Dims& axes) { return product(pick(mesh.axes, axes)); }
inline Type tile_of(const Mesh& mesh, const Type& whole, const Splits& splits) {
  return sharding_of(splits).tile(mesh, whole);
}

// If `axes` begin with those of the dimension, it takes the further ones for as long as they are free and divide
// `size`. Returns whether it took any.
bool extend(const Mesh& mesh, Splits& splits, size_t dimension, const Dims& axes, int64_t size);

// The splits after a reshape from the sizes `from` to `to`, without those under which an element would change device.
Splits reshaped(const Mesh& mesh, const Splits& splits, const Dims& from, const Dims& to);

// The axes of `from` that `to` has elsewhere or lacks. With none, each device finds its new tile within its old one.
Dims displaced_axes(const Splits& from, const Splits& to);

// The splits that an array passes through, ending in `to`. Each step is one slice, all-to-all, permutation of tiles or
// all-gather. Asked for more at once, XLA may gather the whole array on every device, and logs an error about it.
std::vector<Splits> route(const Mesh& mesh, Splits from, const Splits& to);

// The bytes that one device receives on that route.
int64_t bytes_moved(const Mesh& mesh, const Type& whole, const Splits& from, const Splits& to);

}  // namespace systolic::partitioning
