#pragma once

#include "passes/dataflow/dataflow.h"

namespace systolic::estimate {

// What one device of a mesh runs of a placed program: its ops on tiles, and the collectives between them. It follows
// the same assignment of splits as the program that is compiled.
Dataflow share_of_one_device(const Program& program);

}  // namespace systolic::estimate
