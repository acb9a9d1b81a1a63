#pragma once

#include <optional>
#include <string>

#include "ir/program.h"
#include "ir/reduce.h"

namespace systolic {

// An instruction as a StableHLO op in the generic form, less its operands and traced regions.
struct Spelling {
  std::string_view name;
  std::string attributes = {};
  // The scalar op that makes up the op's region, if that is all the region holds. "" means "take the second".
  std::optional<std::string_view> combiner = {};
};

// The scalar op for Spelling::combiner.
std::string_view combiner_name(Combiner combiner, DType dtype);

Spelling spell(const Instruction& instruction, std::span<const Type* const> input_types);

}  // namespace systolic
