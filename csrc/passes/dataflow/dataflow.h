// A program as partitioning and the estimate see it: a list of steps, in which calls are inlined and equal ops merged.
#pragma once

#include "ir/collective.h"
#include "ir/program.h"

namespace systolic {

struct Dataflow;

// For each dimension of an array, the axes of the mesh that split it, the major one first.
using Splits = std::vector<Dims>;

// What a collective sends.
struct Exchange {
  Collective::Kind kind;
  int64_t group_size;
  // An all-gather's result, and any other's operand.
  Type whole;
};

// One op. One that has several results is followed by an Op::result for each.
struct Step {
  Op op;
  Type type;
  // Positions of earlier steps.
  std::vector<size_t> operands;
  // It has the attributes, and the sizes of whole arrays. Undefined for a step that partitioning has added.
  Value node;
  OriginRef origin;
  // A loop's condition and body, or the branches.
  std::vector<Dataflow> bodies;
  std::optional<Exchange> exchange;
  // These two are for a program on a mesh. Along `partial_axes` each device computes a part of the op's results, and
  // the parts are then combined.
  Splits splits = {};
  Dims partial_axes = {};
};

struct Dataflow {
  // In the order in which they were recorded. The parameters are the first.
  std::vector<Step> steps;
  size_t input_count = 0;
  std::vector<size_t> outputs;
  std::vector<Alias> aliases;
};

Dataflow dataflow_of(const Program& program);

// The steps that hold the results of the op at `position`: itself, or those that follow it.
std::vector<size_t> results_of(const Dataflow& flow, size_t position);

// For each parameter of one of a loop's or a branch's bodies, its position among that step's operands.
std::vector<size_t> arguments_of(const Step& control, size_t body);

}  // namespace systolic
