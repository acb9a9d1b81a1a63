// What embedding and embedding_bag share.
#pragma once

#include "ir/value.h"

namespace systolic::ops {

// Indices into a table of `rows` rows, checked as checked_indices() does.
Value checked_rows(const Value& indices, int64_t rows);

// The gradient of a table: each row is the sum of the `grads` whose index names it, or their mean if `by_frequency`.
// `grads` has one more axis than `indices`, and the row `padding_idx` gets nothing.
Value table_gradient(const Value& grads, const Value& indices, int64_t rows, int64_t padding_idx, bool by_frequency,
                     DType dtype);

}  // namespace systolic::ops
