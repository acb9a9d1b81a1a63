// What the ops on images share. An image has a channel axis, perhaps a batch axis before it, and spatial axes last.
#pragma once

#include "ops/support/lowering.h"

namespace systolic::ops {

// An int[N] argument, where one value stands for all N.
Dims per_axis(const Dims& given, int64_t count, std::string_view name);

// Raises unless x has `spatial` spatial axes, and no size but the batch's is 0.
void check_image(const Type& x, int64_t spatial);
// Raises unless a gradient has the dtype and sizes of the result that it belongs to.
void check_gradient(const Value& grad, const Type& expected);

// The sizes of `shape` with the last ones replaced.
inline Dims with_last(const Dims& shape, const Dims& last) { return shape.first(shape.size() - last.size()) + last; }
// x with its last `count` axes as one.
Value flatten_last(const Value& x, int64_t count);
// x with axes of size 1 after its own, so that its first axis broadcasts along `axis` of an array of `rank` axes.
Value align_at(const Value& x, int64_t axis, int64_t rank);

}  // namespace systolic::ops
