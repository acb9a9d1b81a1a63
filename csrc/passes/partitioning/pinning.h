// Makes a program on a mesh right by construction: XLA gets no choice of splits, and no form that it may get wrong.
//
//   factors             which splits each primitive may run with
//   propagation         which splits each value would best have
//   merged_dimensions   keeps a reshape from hiding a split from a product
//   ways, assignment    the splits that each op runs with, and the collectives between ops
//   tiled_ops           the ops that each device runs on its own tiles
//
// It comes after tuning, which makes ops of its own, and so after padding and blocks too.
#pragma once

#include "base/platform.h"
#include "ir/program.h"

namespace systolic::partitioning {

// The program with a constraint on every array. One that runs on a single device is returned as it is.
std::shared_ptr<const Program> pinned(std::shared_ptr<const Program> program, Platform platform);

}  // namespace systolic::partitioning
