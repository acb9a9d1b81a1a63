#include "ir/replay.h"

#include "ir/attributes.h"
#include "ir/origin.h"

namespace systolic {

Values replay(const Program& program, const Values& arguments, const ReplayHooks& hooks,
              const std::function<Value(int64_t, const Value&)>& at_position) {
  OriginScope origin;
  const std::vector<Instruction> instructions = program.instructions();
  std::vector<Values> results(program.size());
  size_t next_argument = 0;
  for (const int64_t position : program.recorded_order()) {
    const Instruction& instruction = instructions[position];
    origin.enter(instruction.origin);
    if (instruction.op == Op::parameter) {
      results[position] = {arguments[next_argument++]};
    } else if (instruction.op == Op::result) {
      results[position] = {hooks.on_node(results[instruction.inputs[0]][instruction.as<attributes::Result>().index])};
    } else {
      Values inputs;
      for (const int64_t input : instruction.inputs) inputs.push_back(results[input][0]);
      results[position] = copy_of(instruction, inputs, hooks);
    }
    if (at_position && !has_many_results(instruction.op))
      results[position][0] = at_position(position, results[position][0]);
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
