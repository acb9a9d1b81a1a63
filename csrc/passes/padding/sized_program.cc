#include "passes/padding/sized_program.h"

#include <map>

#include "base/hash.h"
#include "ir/attributes.h"

namespace systolic::padding {
namespace {

using Positions = std::vector<uint32_t>;

// Appends the program's steps and returns those of its outputs. A called program has `arguments` and a `caller`.
Positions inline_into(std::vector<Step>& steps, const Program& program, std::span<const uint32_t> arguments,
                      std::optional<size_t> caller) {
  Positions positions;
  positions.reserve(program.size());
  std::map<size_t, Positions> call_results;
  size_t next_argument = 0;
  for (Instruction& instruction : program.instructions()) {
    const size_t source = caller.value_or(positions.size());
    SmallVector<uint32_t, 3> inputs;
    for (const int64_t input : instruction.inputs) inputs.push_back(positions[input]);
    if (instruction.op == Op::parameter && caller) {
      positions.push_back(arguments[next_argument++]);
    } else if (instruction.op == Op::call) {
      call_results[positions.size()] = inline_into(steps, *instruction.functions[0], inputs, source);
      positions.push_back(0);
    } else if (instruction.op == Op::result && call_results.contains(instruction.inputs[0])) {
      positions.push_back(call_results[instruction.inputs[0]][instruction.as<attributes::Result>().index]);
    } else {
      positions.push_back(static_cast<uint32_t>(steps.size()));
      steps.push_back({std::move(instruction), std::move(inputs), source});
    }
  }
  Positions outputs;
  for (const int64_t output : program.outputs()) outputs.push_back(positions[output]);
  return outputs;
}

bool has_sizes_as_attributes(const Instruction& instruction) {
  return instruction.op == Op::slice || instruction.op == Op::pad ||
         (instruction.op == Op::constant && instruction.type.shape.empty());
}

// The attributes that say which axes an op works on. Those that hold sizes too are left out.
bool has_only_axes_as_attributes(Op op) {
  return is_elementwise(op) || op == Op::iota || op == Op::broadcast || op == Op::transpose || op == Op::reverse ||
         op == Op::concatenate || op == Op::reduce || op == Op::dot || op == Op::scatter || op == Op::result;
}

}  // namespace

SizedProgram::SizedProgram(const Program& program) {
  steps.reserve(program.size());
  outputs = inline_into(steps, program, {}, std::nullopt);
  size_t count = 0;
  for (const Step& step : steps) {
    const Instruction& one = step.instruction;
    count += one.type.shape.size() + (has_sizes_as_attributes(one) ? one.attributes.size() : 0);
  }
  sizes.reserve(count);
  const auto add = [&](std::span<const int64_t> numbers) {
    for (const int64_t number : numbers) sizes.push_back(fixed(number));
    return Sizes(sizes).last(numbers.size());
  };
  sizeless_hash = program.wiring_hash();
  for (Step& step : steps) {
    const Instruction& one = step.instruction;
    step.shape = add(one.type.shape);
    if (has_sizes_as_attributes(one)) step.attributes = add(one.attributes);
    sizeless_hash = mix(sizeless_hash, step.shape.size());
    if (has_only_axes_as_attributes(one.op)) sizeless_hash = mix(sizeless_hash, one.attributes);
  }
}

}  // namespace systolic::padding
