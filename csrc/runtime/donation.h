// Which inputs of a program its outputs may be written over.
#pragma once

#include "ir/program.h"

namespace systolic::runtime {

// Whether nothing but the latest Graph can reach the input's buffer. Needs the Lock.
bool can_donate(const Node& input);

// What is known of one input.
struct Donor {
  // The output that replaces it, as a weight's next value does its last, or -1.
  int64_t replacement = -1;
  bool is_free = false;
};

// The types of a program's arrays as they are compiled, which is with their padding.
struct ProgramIo {
  std::vector<const Type*> inputs;
  std::vector<const Type*> outputs;
};

// A replacement is aliased to its input even while something else holds that. Such an input is withheld at launch, so
// taking a snapshot of the weights compiles nothing.
std::vector<Alias> find_aliases(std::span<const Donor> donors, const ProgramIo& types);

}  // namespace systolic::runtime
