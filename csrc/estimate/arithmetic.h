// How much one op computes.
#pragma once

#include "passes/dataflow/dataflow.h"

namespace systolic::estimate {

// `batch` products of a matrix of rows by depth with one of depth by columns.
struct Product {
  double batch;
  int64_t rows;
  int64_t depth;
  int64_t columns;
  // Through the matrix unit, which takes bfloat16.
  int passes;

  double flops() const { return 2 * batch * static_cast<double>(rows) * static_cast<double>(depth * columns); }
};

inline bool is_product(Op op) { return op == Op::dot || op == Op::convolution; }

// Of a dot or a convolution.
Product product_of(const Dataflow& flow, const Step& step);

// Of any other op, counted as XLA does: one for each element that is combined, and none for those that are moved.
double other_flops(const Dataflow& flow, const Step& step);

}  // namespace systolic::estimate
