// Guesses, from one program, how its sizes follow the length of its input. A wrong guess costs a compile that is never
// used; it cannot change a result, since real programs are padded by what they themselves show.
#pragma once

#include "passes/padding/sized_program.h"

namespace systolic::padding {

// Whether an array of integers that the program takes, such as token ids, has an axis of this length.
bool takes_sequence_of(const SizedProgram& sized, int64_t length);

// What the sized's `sizes` would probably be for a sequence one shorter.
std::vector<int64_t> sizes_for_shorter(const SizedProgram& sized, int64_t length);

}  // namespace systolic::padding
