// A program that others wrote, listed op by op so that it can be estimated. That is how the estimate is held against
// the programs that the TPU compiler has priced. Nothing checks it, and it is never compiled.
#pragma once

#include "ir/program.h"

namespace systolic::estimate {

struct Outline {
  struct Line {
    // MLIR's, or "parameter".
    std::string name;
    std::vector<Type> types = {};
    // Values have numbers, in any order.
    std::vector<size_t> results = {};
    std::vector<size_t> operands = {};
    // Packed. Those that the estimate does not read need only tell ops apart.
    std::vector<int64_t> attributes = {};
    std::vector<Outline> functions = {};
  };
  // The parameters are the first.
  std::vector<Line> lines;
  std::vector<size_t> outputs;
};

// By MLIR's name.
DType dtype_named(std::string_view name);

std::shared_ptr<Program> program_of(const Outline& outline);

}  // namespace systolic::estimate
