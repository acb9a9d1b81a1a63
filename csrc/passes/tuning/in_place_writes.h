// Keeps a write in place from reading what it has just written.
//
// XLA fuses the making of an update into the write. It means to refuse where the update reads another part of the
// target, but its test (InstructionFusion::ShouldFuseInPlaceOp) only compares instructions. It misses a buffer that is
// reached through two reshapes, or through two values that are merged later. The CPU plugin has that fault, and the TPU
// compiler may share it.
//
// So an update that could be reading its target is finished behind a barrier, and the write stays in place. Any other
// update fuses with its write: a KV cache's new row, or a tile that reads only the elements that it replaces.
#pragma once

#include "ir/program.h"

namespace systolic::tuning {

// The program must hold no calls.
std::shared_ptr<const Program> with_overlapping_updates_finished(const std::shared_ptr<const Program>& program);

}  // namespace systolic::tuning
