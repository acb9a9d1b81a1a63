// Rebuilds a Program node by node, with a chance to replace each.
#pragma once

#include <functional>

#include "ir/program.h"
#include "ir/replay.h"

namespace systolic::tuning {

// Takes a node whose inputs have been rewritten, and returns one with the same type and values, or the node itself.
// It may add constants but no inputs.
using Rule = std::function<Value(const Value& node)>;

// What a function of a program is for.
enum class Region : uint8_t {
  main,
  // A loop's condition or body, or a branch.
  control,
  // A reducer or a comparator, where XLA takes only plain arithmetic.
  scalar,
};

// A Rule for a pass that has analysed the program's instructions by position.
using PositionRule = std::function<Value(int64_t position, const Value& node)>;

// Replays the program into one with the same inputs, outputs and aliases.
std::shared_ptr<const Program> rebuilt(const Program& program, const ReplayHooks& hooks,
                                       const PositionRule& at_position = nullptr);

// The result has the same inputs, outputs and aliases. Each region gets a rule of its own, which may keep its Values.
std::shared_ptr<const Program> rewrite(const Program& program, const std::function<Rule(Region)>& rule_for);

// The same primitive on other inputs.
inline Value with_inputs(const Value& node, const Values& inputs) {
  return make_node(node.op(), node.type(), inputs, node.node()->attributes);
}

}  // namespace systolic::tuning
