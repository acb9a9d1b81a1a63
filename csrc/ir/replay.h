// Turns a Program back into nodes, for whatever wants to change it or look inside it.
#pragma once

#include "ir/program.h"

namespace systolic {

struct ReplayHooks {
  // Given each new node, and gives what takes its place.
  std::function<Value(const Value&)> on_node = std::identity{};
  // Likewise for each function of a loop, a branch, a sort or a reduction.
  std::function<std::shared_ptr<const Program>(Op, const std::shared_ptr<const Program>&)> on_function =
      [](Op, const std::shared_ptr<const Program>& function) { return function; };
};

// The program's outputs for these arguments. Calls are inlined, and the recorded order is kept.
// `at_position` may replace the value of each of the program's own instructions, for a pass that has analysed them.
Values replay(const Program& program, const Values& arguments, const ReplayHooks& hooks = {},
              const std::function<Value(int64_t position, const Value&)>& at_position = nullptr);

// The results of one instruction on other inputs. It is no parameter and no result.
Values copy_of(const Instruction& instruction, const Values& inputs, const ReplayHooks& hooks = {});

Values parameters_of(const std::vector<Type>& types);
// The program that takes exactly `parameters`, in order, followed by any other input that `outputs` need.
std::shared_ptr<Program> program_of(const Values& parameters, const Values& outputs);

}  // namespace systolic
