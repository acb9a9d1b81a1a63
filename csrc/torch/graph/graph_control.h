// What a compiled graph needs besides ATen's ops. Each takes and gives tensors, and must be called without the Lock.
#pragma once

#include "torch/graph/graph_tensors.h"

namespace systolic::glue {

// These two are for use inside a traced function. The bodies may use any tensor that is in scope there.
// Only the chosen branch runs, and only its checks can fail.
Tensors traced_cond(const at::TensorBase& predicate, const TensorFunction& if_true, const TensorFunction& if_false);
// The first of `state` is a bool scalar that says whether to run `body` (again).
Tensors traced_while(const Tensors& state, const TensorFunction& body);

// `step` takes the carried tensors and one slice of each sequence, and gives the next carried tensors and any outputs.
// The result is the last carried tensors, then each output stacked.
Tensors traced_scan(const Tensors& carried, const Tensors& sequences, const TensorFunction& step);

// The same tensors, but XLA neither starts work on one before all are ready nor shares work between the two sides.
Tensors behind_barrier(const Tensors& tensors);

// Where the next draw on the device will be: its seed and offset, as a tensor there.
at::TensorBase next_draw(runtime::Device& tpu);
// Runs `body` so that its draws are those that followed next_draw(). The generator does not move.
void redraw(const at::TensorBase& place, const std::function<void()>& body);

}  // namespace systolic::glue
