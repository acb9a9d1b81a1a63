#include "ir/replay.h"

#include "ir/attributes.h"
#include "ir/origin.h"

namespace systolic {

Values replay(const Program& program, const Values& arguments, const ReplayHooks& hooks) {
  OriginScope origin;
  std::vector<Values> results;
  results.reserve(program.size());
  size_t next_argument = 0;
  for (const Instruction& instruction : program.instructions()) {
    origin.enter(instruction.origin);
    const Op op = instruction.op;
    if (op == Op::parameter) {
      results.push_back({arguments[next_argument++]});
      continue;
    }
    if (op == Op::result) {
      results.push_back({hooks.on_node(results[instruction.inputs[0]][instruction.as<attributes::Result>().index])});
      continue;
    }
    Values inputs;
    for (const int64_t position : instruction.inputs) inputs.push_back(results[position][0]);
    results.push_back(copy_of(instruction, inputs, hooks));
  }
  Values outputs;
  for (const int64_t position : program.outputs()) outputs.push_back(results[position][0]);
  return outputs;
}

Values copy_of(const Instruction& instruction, const Values& inputs, const ReplayHooks& hooks) {
  const Op op = instruction.op;
  if (op == Op::call) return replay(*instruction.functions[0], inputs, hooks);
  if (!has_many_results(op)) return {hooks.on_node(make_node(op, instruction.type, inputs, instruction.attributes))};
  std::vector<std::shared_ptr<const Program>> functions;
  for (const auto& function : instruction.functions) functions.push_back(hooks.on_function(op, function));
  return make_nodes(op, instruction.result_types(), inputs, without_result_types(op, instruction.attributes),
                    std::move(functions));
}

Values parameters_of(const std::vector<Type>& types) {
  Values parameters;
  for (const Type& type : types) parameters.push_back(make_node(Op::parameter, type));
  return parameters;
}

std::shared_ptr<Program> program_of(const Values& parameters, const Values& outputs) {
  const std::vector<Node*> roots = nodes_of(outputs);
  return std::make_shared<Program>(Graph(roots, nodes_of(parameters)), roots);
}

}  // namespace systolic
