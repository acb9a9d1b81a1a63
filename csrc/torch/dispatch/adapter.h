// The one kernel that serves every lowering.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/support/lowering.h"

namespace systolic::glue {

// How one schema is served.
struct Binding {
  Binding(const ops::Registration& lowering, const c10::FunctionSchema& schema, bool is_in_place_sibling);

  const ops::Registration* lowering;
  // As users know it: "add".
  std::string name;
  uint64_t id;
  size_t argument_count;

  // Where each of the lowering's results goes.
  struct Destination {
    static constexpr int kNewTensor = -1;
    int argument;
    // An out= argument takes the result's sizes.
    bool resizes;
    bool is_list = false;
  };
  SmallVector<Destination, 3> destinations;
  size_t return_count;
  SmallVector<int, 3> written_arguments;
};

struct ResultLayout {
  c10::ScalarType dtype;
  Dims sizes;
  Dims strides;
};

// If `layouts` are given, the op's new tensors are made so, and then written to like out= arguments.
void run_lowering(const Binding& binding, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                  std::span<const ResultLayout> layouts = {});

// Runs the op on the CPU, counted, and moves its results back.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Calls `visit` with each defined tensor of an argument, whether it is one, or a list.
template <class Visit>
void for_each_tensor(const c10::IValue& argument, const Visit& visit) {
  if (argument.isTensor()) {
    if (argument.toTensor().defined()) visit(argument.toTensor());
  } else if (argument.isList() && !argument.isIntList()) {
    for (const c10::IValue& item : argument.toListRef()) for_each_tensor(item, visit);
  }
}

// The value with `move` applied to each of its defined tensors.
template <class Move>
c10::IValue with_tensors(const c10::IValue& value, const Move& move) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(move(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors(list.get(i), move));
  return list;
}

// The argument that a result is, or is a view of.
std::optional<size_t> aliased_argument(const c10::FunctionSchema& schema, size_t result);

// The device of the first tensor that is on one, or else the device argument.
c10::Device device_of(c10::ArrayRef<c10::IValue> arguments);

}  // namespace systolic::glue
