// How often the bodies of loops and branches run. Their integers are computed as the device would, so a loop that skips
// the tiles which a mask hides is counted as it runs.
#pragma once

#include <map>

#include "ir/integers.h"
#include "passes/dataflow/dataflow.h"

namespace systolic::estimate {

// Nothing for a value that is no small integer, or depends on one that is not.
using Known = std::optional<integers::Grid>;

struct Runs {
  std::map<const Dataflow*, double> counts;
  // Whether a loop's end depends on floats. It counts once.
  bool has_open_loop = false;
};

// Follows one run of `flow`, and gives its outputs.
std::vector<Known> follow(const Dataflow& flow, const std::vector<Known>& inputs, Runs& runs);

}  // namespace systolic::estimate
