#include "ir/control.h"

#include "ir/attributes.h"
#include "ir/elementwise.h"
#include "ir/structure.h"

namespace systolic {
namespace {

// The node's inputs are the arguments, then each function's captures in turn.
Values with_functions(Op op, const std::vector<Type>& types, Values inputs, std::span<const Function> functions) {
  const int64_t argument_count = std::ssize(inputs);
  std::vector<std::shared_ptr<const Program>> programs;
  for (const Function& function : functions) {
    inputs.insert(inputs.end(), function.captures.begin(), function.captures.end());
    programs.push_back(function.program);
  }
  return make_nodes(op, types, inputs, pack(attributes::Control{argument_count}), std::move(programs));
}

void check_arity(const Function& function, const Values& arguments) {
  const size_t expected = function.program->input_count() - function.captures.size();
  check(arguments.size() == expected, "the function takes ", expected, " tensors but got ", arguments.size());
}

void check_same_types(const std::vector<Type>& actual, const std::vector<Type>& expected, std::string_view what) {
  check(actual.size() == expected.size(), what, " gives ", actual.size(), " tensors instead of ", expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    check(actual[i] == expected[i], what, " gives ", actual[i], " instead of ", expected[i], " as result ", i);
  }
}

}  // namespace

Values while_loop(const Values& state, const Function& condition, const Function& body) {
  check_arity(condition, state);
  check_arity(body, state);
  check_same_types(condition.result_types, {{DType::pred, {}}}, "the loop's condition");
  check_same_types(body.result_types, types_of(state), "the loop's body");
  return with_functions(Op::while_loop, body.result_types, state, std::vector{condition, body});
}

Values while_loop(const Values& state, const std::function<Value(const Values&)>& condition, const Body& body) {
  const std::vector<Type> types = types_of(state);
  const Function goes_on = trace(types, [&](const Values& now) { return Values{condition(now)}; });
  return while_loop(state, goes_on, trace(types, body));
}

Values for_loop(int64_t count, const Values& state, const std::function<Values(const Value&, const Values&)>& body) {
  if (count <= 0) return state;
  Values counted = state;
  counted.push_back(constant(0, DType::s32));
  counted = while_loop(
      counted, [&](const Values& now) { return now.back() < count; },
      [&](const Values& now) {
        Values next = body(now.back(), Values(now.begin(), now.end() - 1));
        next.push_back(now.back() + 1);
        return next;
      });
  counted.pop_back();
  return counted;
}

Values scan(const Values& carried, const Values& sequences, bool is_reversed, const Body& step) {
  const int64_t count = sequences.at(0).size(0);
  std::vector<Type> types = types_of(carried);
  for (const Value& sequence : sequences) {
    const Dims& shape = sequence.shape();
    types.push_back({sequence.dtype(), Dims(std::span(shape).subspan(1))});
  }
  const Function once = trace(types, step);
  Values state = carried;
  for (const Type& type : std::span(once.result_types).subspan(carried.size())) {
    state.push_back(zeros({type.dtype, Dims{count} + type.shape}));
  }
  return for_loop(count, state, [&](const Value& i, const Values& now) {
    const Value position = is_reversed ? (count - 1) - i : i;
    Values arguments(now.begin(), now.begin() + std::ssize(carried));
    for (const Value& sequence : sequences)
      arguments.push_back(squeeze(dynamic_slice_axis(sequence, 0, position, 1), 0));
    Values next = call(once, arguments);
    for (size_t j = carried.size(); j < next.size(); ++j) {
      next[j] = dynamic_update_axis(now[j], unsqueeze(next[j], 0), 0, position);
    }
    return next;
  });
}

Values branch(const Value& index, const std::vector<Function>& branches, const Values& arguments) {
  check(index.rank() == 0 && !branches.empty(), "expected a scalar index and some branches but got ", index);
  for (const Function& function : branches) {
    check_arity(function, arguments);
    check_same_types(function.result_types, branches.front().result_types, "a branch");
  }
  Values inputs = arguments;
  inputs.insert(inputs.begin(), index.to(DType::s32));
  return with_functions(Op::branch, branches.front().result_types, std::move(inputs), branches);
}

Values call(const Function& function, const Values& arguments) {
  check_arity(function, arguments);
  return with_functions(Op::call, function.result_types, arguments, {&function, 1});
}

Values barrier(const Values& values) { return make_nodes(Op::barrier, types_of(values), values); }

Values custom_call(std::string_view target, const Values& inputs, const std::vector<Type>& result_types,
                   std::string_view config) {
  return make_nodes(Op::custom_call, result_types, inputs,
                    pack(attributes::CustomCall{std::string(target), std::string(config)}));
}

}  // namespace systolic
