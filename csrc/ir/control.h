// Primitives that run traced functions. A body may use Values from outside; it must not read data on the host.
#pragma once

#include "ir/program.h"

namespace systolic {

// Runs `body` on the state, which keeps its types, for as long as `condition` gives a true scalar.
Values while_loop(const Values& state, const std::function<Value(const Values&)>& condition, const Body& body);
Values while_loop(const Values& state, const Function& condition, const Function& body);
// The same for i = 0 .. count - 1, an int32 scalar.
Values for_loop(int64_t count, const Values& state, const std::function<Values(const Value& i, const Values&)>& body);

// Runs `step` on the carried values and one slice of each of `sequences`, along their first axis. It gives the next
// carried values, then outputs. The result is the last carried values, then each output stacked in the slices' order.
Values scan(const Values& carried, const Values& sequences, bool is_reversed, const Body& step);

// Runs just one of the branches, which take `arguments` and agree on their result types. An index that is out of
// range picks the last.
Values branch(const Value& index, const std::vector<Function>& branches, const Values& arguments);

Values call(const Function& function, const Values& arguments);

// The identity, but XLA moves no computation across it and merges none from its two sides.
Values barrier(const Values& values);

// One of XLA's named routines, such as "Qr" or "Eigh". Or else `target` is "@name", and `config` is StableHLO that
// defines a function of that name, which is linked into the program. Equal names must have equal definitions.
Values custom_call(std::string_view target, const Values& inputs, const std::vector<Type>& result_types,
                   std::string_view config = "");

}  // namespace systolic
