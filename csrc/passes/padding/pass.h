// Rewrites a program for sizes rounded up to a bucket, with the true sizes as inputs, so that one executable serves
// every size in the bucket.
#pragma once

#include "passes/padding/sized_program.h"

namespace systolic::padding {

// A scalar input that follows a padded program's arrays.
struct SizeInput {
  DType dtype;
  // It takes this symbol's value, or `bits` if that is 0.
  uint32_t symbol;
  int64_t bits;
};

struct PaddedProgram {
  // It has no aliases.
  std::shared_ptr<const Program> program;
  // One for each of the exact program's inputs and outputs. Their real elements come first on each axis.
  std::vector<Type> input_types;
  std::vector<Type> output_types;
  std::vector<SizeInput> size_inputs;
  // The most that each symbol may be, if it is a length.
  std::vector<int64_t> capacities;
};

struct Outcome {
  // Null if the padding would be too large, or a step cannot be padded.
  std::shared_ptr<const PaddedProgram> padded;
  // In the second case, the position of the program's instruction.
  std::optional<size_t> obstacle;
};

// `buckets` are by symbol. Where they would multiply the work, each size is rounded up as little as can be.
Outcome pad_program(const SizedProgram& sized, const std::vector<int64_t>& buckets);

}  // namespace systolic::padding
