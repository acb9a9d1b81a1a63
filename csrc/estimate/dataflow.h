// A program as the estimate sees it: calls are inlined, equal ops are merged, and types are those of one device.
#pragma once

#include "ir/collective.h"
#include "ir/program.h"

namespace systolic::estimate {

struct Dataflow;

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
};

struct Dataflow {
  // In the order in which they were recorded. The parameters are the first.
  std::vector<Step> steps;
  size_t input_count = 0;
  std::vector<size_t> outputs;
  std::vector<Alias> aliases;
};

Dataflow dataflow_of(const Program& program);

// For each parameter of one of a loop's or a branch's bodies, its position among that step's operands.
std::vector<size_t> arguments_of(const Step& control, size_t body);

}  // namespace systolic::estimate
