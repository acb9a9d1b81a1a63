// What PyTorch's reductions have in common.
#pragma once

#include <optional>

#include "ir/number.h"

namespace systolic::ops {

// The axes that a `dim` argument names, counted from 0. None and the empty list both mean every axis.
Dims reduced_axes(const Value& x, const std::optional<Dims>& dims);

// The dtype of a sum or a product: the one asked for, or else int64 for integers and bool.
inline DType total_type(const Value& x, std::optional<DType> asked) {
  return asked.value_or(is_inexact(x.dtype()) ? x.dtype() : DType::s64);
}

// The narrowest dtype that a TPU counts to `limit` in.
inline DType counting_type(int64_t limit) { return limit <= INT32_MAX ? DType::s32 : DType::s64; }

// How many elements are not zero, in counting_type().
Value count_nonzero(const Value& x, const Dims& axes, bool keep = false);

// PyTorch lets a tensor with no dimensions pass for one with a single element wherever an op takes a `dim`.
Value at_least_1d(const Value& x);

// How many elements lie along `dim`, in that sense.
int64_t length_along(const Value& x, int64_t dim);

}  // namespace systolic::ops
