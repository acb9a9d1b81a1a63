#pragma once

#include <ATen/core/TensorBase.h>

#include <span>

#include "ops/support/lowering.h"

namespace systolic::glue {

// The strides that the CPU would give a new result of `shape`, made from `inputs`.
Dims result_strides(ops::Strides rule, const Dims& shape, std::span<const at::TensorBase* const> inputs);

// Dense strides that fall along `order`.
Dims strides_in_order(const Dims& shape, const Dims& order);

// The axes of TensorIterator's result, from the largest stride to the smallest.
Dims elementwise_order(const Dims& shape, std::span<const at::TensorBase* const> inputs);

}  // namespace systolic::glue
