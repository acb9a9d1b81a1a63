// Tells the runtime when the outermost backward pass ends, which autograd offers no hook for.
#pragma once

#include <ATen/core/TensorBase.h>

#include "runtime/device.h"

namespace systolic::glue {

// Call it for each op of a backward pass.
void watch_backward_pass(runtime::Device& tpu);

// The device of this thread's latest backward pass, or null.
runtime::Device* training_device();
void note_training(runtime::Device& tpu);

// A leaf that a backward pass reached.
struct Leaf {
  at::TensorBase tensor;
  // Whether the pass created its gradient, and did not add to an earlier one.
  bool has_new_gradient;
};
// It is called without the Lock, as the backward pass of a step that may yet fail ends.
using LeafObserver = std::function<void(uint64_t step, bool has_open_checks, const std::vector<Leaf>&)>;
void set_leaf_observer(LeafObserver observer);

}  // namespace systolic::glue
