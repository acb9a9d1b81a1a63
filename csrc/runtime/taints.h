#pragma once

#include "runtime/extraction.h"

namespace systolic::runtime {

// For each output of a program, the checks that it depends on: the program's own, which `outcome` will decide, and
// those of its inputs that have not passed. Empty if no output depends on any. Needs the Lock.
std::vector<std::shared_ptr<const Taints>> taints_of_outputs(const Extraction& work,
                                                             const std::shared_ptr<Outcome>& outcome);

// Waits until it is known whether a value is spoiled, and returns what reading it should raise. Call it without the
// Lock.
std::optional<Error> failure_among(const Taints& taints);

}  // namespace systolic::runtime
