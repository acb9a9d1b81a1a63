// Records a function of tensors as the body of a loop or a branch. All must be called without the Lock.
#pragma once

#include "ir/program.h"
#include "torch/graph/graph_tensors.h"

namespace systolic::glue {

// A body after it has run. The worst offsets of its checks are still its own nodes, and must leave it as results.
struct Region {
  explicit Region(const std::vector<Type>& parameter_types) : tracer(parameter_types) {}

  Tracer tracer;
  Values results;
  runtime::Checks checks;
};

// Returns the tensors that the body gave.
Tensors run_in(Region& region, const TensorFunction& body, const Tensors& arguments);

// Contiguous tensors that hold the values.
Tensors new_tensors(runtime::Device& tpu, const Values& values);

}  // namespace systolic::glue
