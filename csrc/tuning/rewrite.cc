#include "tuning/rewrite.h"

#include "ir/attributes.h"
#include "ir/origin.h"

namespace systolic::tuning {
namespace {

using Rules = std::function<Rule(Region)>;

std::shared_ptr<const Program> rewrite_region(const Program& program, Region region, const Rules& rule_for);

Values rebuild_with_regions(const Instruction& instruction, const Values& inputs, const Rules& rule_for) {
  const bool controls = instruction.op == Op::while_loop || instruction.op == Op::branch;
  std::vector<std::shared_ptr<const Program>> functions;
  for (const auto& function : instruction.functions) {
    functions.push_back(rewrite_region(*function, controls ? Region::control : Region::scalar, rule_for));
  }
  AttributeReader in(instruction.attributes);
  const std::vector<Type> types = in.types();
  return make_nodes(instruction.op, types, inputs, in.rest(), std::move(functions));
}

// Calls are inlined, so that a rule can look across them.
Values replay(const Program& program, const Values& arguments, const Rule& rule, const Rules& rule_for) {
  const OriginScope origin;
  std::vector<Values> results;
  results.reserve(program.size());
  size_t next_argument = 0;
  for (const Instruction& instruction : program.instructions()) {
    origin.enter(instruction.origin);
    if (instruction.op == Op::parameter) {
      results.push_back({arguments[next_argument++]});
      continue;
    }
    if (instruction.op == Op::result) {
      results.push_back({rule(results[instruction.inputs[0]][instruction.attributes[0]])});
      continue;
    }
    Values inputs;
    for (const int64_t position : instruction.inputs) inputs.push_back(results[position][0]);
    if (instruction.op == Op::call) {
      results.push_back(replay(*instruction.functions[0], inputs, rule, rule_for));
    } else if (has_many_results(instruction.op)) {
      results.push_back(rebuild_with_regions(instruction, inputs, rule_for));
    } else {
      results.push_back({rule(make_node(instruction.op, instruction.type, inputs, instruction.attributes))});
    }
  }
  Values outputs;
  for (const int64_t position : program.outputs()) outputs.push_back(results[position][0]);
  return outputs;
}

std::shared_ptr<const Program> rewrite_region(const Program& program, Region region, const Rules& rule_for) {
  const OriginScope origin;
  set_current_origin(0);
  Values parameters;
  for (const Instruction& instruction : program.instructions()) {
    if (instruction.op == Op::parameter) parameters.push_back(make_node(Op::parameter, instruction.type));
  }
  const Values results = replay(program, parameters, rule_for(region), rule_for);
  const std::vector<Node*> outputs = nodes_of(results);
  return std::make_shared<const Program>(Graph(outputs, nodes_of(parameters)), outputs, program.aliases());
}

}  // namespace

std::shared_ptr<const Program> rewrite(const Program& program, const Rules& rule_for) {
  return rewrite_region(program, Region::main, rule_for);
}

}  // namespace systolic::tuning
