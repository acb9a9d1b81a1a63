#pragma once

#include <string>

#include "ir/program.h"

namespace systolic {

// The program as a StableHLO module with one function, `main`. Ops are in MLIR's generic form, the syntax least
// likely to change between releases of a plugin. Without `locations`, equal programs print equal text.
std::string to_stablehlo(const Program& program, bool locations = true);

// One op of that text, as data.
struct PrintedOp {
  // Without its dialect.
  std::string name;
  std::string attributes;
  OriginRef origin;
  std::vector<Type> result_types;
  std::vector<Type> operand_types = {};
  // The numbers of SSA values. The program's inputs have the first.
  std::vector<int64_t> operands = {};
};

// An op's regions come before it, and the program's `return` is last.
std::vector<PrintedOp> printed_ops(const Program& program);

}  // namespace systolic
