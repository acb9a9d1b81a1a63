// Splits a program that repeats itself into pieces, of which few are distinct. Those are compiled once and launched
// many times, so a model's depth costs the compiler nothing. The split depends on the program alone.
#pragma once

#include <optional>

#include "ir/program.h"

namespace systolic::blocks {

// Sizes count ops other than views.
struct Limits {
  // A launch costs what some dozens of small ops do, so shorter repeats are taken several at a time.
  size_t smallest_block = 48;
  // A program stays whole unless this much of it need not be compiled, and half of it.
  size_t least_saving = 1200;
  // So many ops in a row without a product are taken for an optimizer's.
  size_t long_stretch = 256;
};

// One launch. Arrays pass between pieces in numbered slots, of which the first hold the program's inputs.
struct Piece {
  // An index into the sequence's programs.
  size_t program = 0;
  std::vector<size_t> inputs;
  std::vector<size_t> outputs;
  // The slots that nothing needs afterwards.
  std::vector<size_t> released;
};

// A number that differs between blocks which are otherwise equal, and so is an input of their program.
struct Scalar {
  size_t slot;
  int64_t bits;
};

struct Sequence {
  std::vector<std::shared_ptr<const Program>> programs;
  std::vector<Piece> pieces;
  // By slot.
  std::vector<Type> types;
  std::vector<Scalar> scalars;
  // The slots of the program's outputs.
  std::vector<size_t> outputs;
};

// Nothing if the program is best compiled whole.
std::optional<Sequence> split(const Program& program, const Limits& limits = {});

}  // namespace systolic::blocks
