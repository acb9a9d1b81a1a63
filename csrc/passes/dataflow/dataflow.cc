#include "passes/dataflow/dataflow.h"

#include <map>

#include "ir/attributes.h"
#include "ir/replay.h"

namespace systolic {
namespace {

// Equal for steps that compute the same.
std::vector<int64_t> identity_of(const Node& node, const std::vector<size_t>& operands) {
  std::vector<int64_t> words{static_cast<int64_t>(node.op), static_cast<int64_t>(node.type.dtype), node.type.rank(),
                             std::ssize(operands)};
  words.insert(words.end(), node.type.shape.begin(), node.type.shape.end());
  words.insert(words.end(), operands.begin(), operands.end());
  words.insert(words.end(), node.attributes.begin(), node.attributes.end());
  if (node.extras) {
    for (const auto& function : node.extras->functions) words.push_back(static_cast<int64_t>(function->hash()));
  }
  return words;
}

void add_with_results(Dataflow& flow, Step step) {
  const Node& node = *step.node.node();
  if (node.op == Op::while_loop || node.op == Op::branch) {
    for (const auto& function : node.extras->functions) step.bodies.push_back(dataflow_of(*function));
  }
  const std::vector<Type> results =
      has_many_results(node.op) ? unpack_result_types(node.attributes) : std::vector<Type>{};
  if (node.op == Op::collective) {
    const auto how = step.node.as<Collective>();
    step.exchange = {how.kind, how.group_size,
                     how.kind == Collective::Kind::all_gather ? results[0] : node.inputs[0]->type};
  }
  const size_t position = flow.steps.size();
  flow.steps.push_back(std::move(step));
  for (const Type& type : results) flow.steps.push_back({Op::result, type, {position}, {}, node.origin});
}

}  // namespace

Dataflow dataflow_of(const Program& program) {
  const Values parameters = parameters_of(program.input_types());
  const Values outputs = replay(program, parameters);
  std::vector<Node*> nodes = Graph(nodes_of(outputs), nodes_of(parameters)).nodes();
  std::ranges::sort(nodes, {}, &Node::serial);

  Dataflow flow{{}, parameters.size(), {}, program.aliases()};
  std::vector<size_t> positions(nodes.size());
  std::map<std::vector<int64_t>, size_t> seen;
  for (Node* node : nodes) {
    std::vector<size_t> operands;
    for (const Node* input : node->inputs) operands.push_back(positions[input->position]);
    size_t& position = positions[node->position];
    if (node->op == Op::result) {
      position = operands[0] + 1 + Value(node).as<attributes::Result>().index;
      flow.steps[position].node = Value(node);
      continue;
    }
    position = flow.steps.size();
    if (node->op != Op::parameter && node->op != Op::barrier)
      position = seen.try_emplace(identity_of(*node, operands), position).first->second;
    if (position == flow.steps.size())
      add_with_results(flow, {node->op, node->type, std::move(operands), Value(node), node->origin});
  }
  for (const Value& output : outputs) flow.outputs.push_back(positions[output.node()->position]);
  return flow;
}

std::vector<size_t> results_of(const Dataflow& flow, size_t position) {
  if (!has_many_results(flow.steps[position].op)) return {position};
  std::vector<size_t> results;
  for (size_t next = position + 1; next < flow.steps.size() && flow.steps[next].op == Op::result; ++next)
    results.push_back(next);
  return results;
}

std::vector<size_t> arguments_of(const Step& control, size_t body) {
  // A branch's first operand is its index. Each body's captures follow those of the one before.
  const size_t first = control.op == Op::branch ? 1 : 0;
  const auto shared_end = static_cast<size_t>(control.node.as<attributes::Control>().operand_count);
  size_t capture = shared_end;
  for (size_t i = 0; i < body; ++i) capture += control.bodies[i].input_count - (shared_end - first);
  std::vector<size_t> arguments;
  for (size_t i = first; arguments.size() < control.bodies[body].input_count; ++i)
    arguments.push_back(i < shared_end ? i : capture++);
  return arguments;
}

}  // namespace systolic
