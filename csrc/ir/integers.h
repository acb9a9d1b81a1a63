// Computes small integer and boolean values on the host, one node at a time.
#pragma once

#include "ir/value.h"

namespace systolic::integers {

using Elements = std::vector<int64_t>;

// A strided view, so that a window of a large array costs only its own size.
struct Grid {
  std::shared_ptr<const Elements> owner;
  const int64_t* data;
  Dims shape;
  Dims strides;
};

Grid dense(Elements elements, const Dims& shape);
// Whether its elements fit a Grid, and are few enough.
bool is_small(const Type& type);
// Of row-major bytes. One of int64 only points at them.
Grid grid_of(const Type& type, const char* bytes);
// Broadcast to `shape` as NumPy does.
Elements elements_of(const Grid& grid, const Dims& shape);

// Whether evaluate() knows the node's op.
bool can_evaluate(const Value& node);
Grid evaluate(const Value& node, std::span<const Grid* const> inputs);

}  // namespace systolic::integers
