// A function that each device of a mesh runs on its own tiles, so that XLA's partitioner never looks inside it.
//
// It is the one custom call that has a function. Only the last pass before printing makes it.
#pragma once

#include "ir/program.h"

namespace systolic {
namespace attributes {

struct PerTile {
  std::vector<Sharding> operands;
  std::vector<Sharding> results;
};

}  // namespace attributes

inline bool is_per_tile(const Instruction& instruction) {
  return instruction.op == Op::custom_call && !instruction.functions.empty();
}

// `operands` and `result_types` are whole arrays. `body` takes and gives tiles, and can use no Value from outside.
Values per_tile(const Mesh& mesh, const attributes::PerTile& shardings, const Values& operands,
                const std::vector<Type>& result_types, const Body& body);

}  // namespace systolic
