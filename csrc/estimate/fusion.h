// Which ops share a kernel, and so which values are ever stored. The rules are those of XLA's own fusion passes.
#pragma once

#include "estimate/arithmetic.h"

namespace systolic::estimate {

// Arrays are named by the position of the step that makes them.
struct Access {
  size_t array;
  // A slice reads less than all.
  int64_t bytes;
};

struct Kernel {
  // The step that it is named after: its product, or else its last.
  size_t step;
  std::vector<Access> reads = {};
  std::vector<Access> writes = {};
  // Besides the product's.
  double flops = 0;
  std::optional<Product> product = std::nullopt;
  // The elements that it loops over, or 0 if nothing else can join that loop.
  int64_t extent = 0;
  // Pairs of a result and the operand whose memory it takes over, if nothing reads that later.
  std::vector<std::pair<size_t, size_t>> overwrites = {};
};

struct Fused {
  // In the order of their steps.
  std::vector<Kernel> kernels;
  // By step: the array that holds its value. A reshape shares its operand's.
  std::vector<size_t> arrays;
};

Fused fused(const Dataflow& flow);

// Joins each kernel to the one before it where both loop over the same elements, as a product does with the update that
// uses it. What only passes from one to the other is no longer stored.
void join_neighbours(Fused& fused, const Dataflow& flow);

}  // namespace systolic::estimate
