// Conditions on data, such as an index being in range. The host decides those on values that it knows. The device
// evaluates the others along with the work that they guard, so that checking never makes the host wait.
// Everything here needs the Lock.
#pragma once

#include "cuts/planner.h"
#include "ir/value.h"
#include "runtime/outcome.h"

namespace systolic {
namespace runtime {

class PendingWork;

struct Check {
  std::shared_ptr<const CheckSpec> spec;
  // A uint64 scalar: how far above `range.low` the worst element lies, with those below it wrapping around.
  // Undefined once the check has been launched.
  Value worst_offset;
  // The checked array, for a check at the top level of a traced function.
  Value values = {};

  cuts::OpIndex recorded = 0;
  std::weak_ptr<PendingWork> recorder = {};
  // Its place among the checks of the latest program that took it.
  size_t position = 0;
  // Where its result is, once it has been launched.
  std::shared_ptr<const Taints> result = nullptr;
};
using Checks = std::vector<std::shared_ptr<Check>>;

// Raises if the host knows the values and one is out of range. Returns whether it knows them.
bool check_on_host(const Value& values, const RangeCheck& range);

Check make_check(std::string op, const Value& values, RangeCheck range);

// Hangs an op's checks on its result, so that any program that computes the result runs them, and the result is known
// to depend on them. The op's first node had the serial `first_serial`. It may give another node for the same value.
Value guarded(const Value& result, const Checks& checks, uint64_t first_serial);

}  // namespace runtime

struct NodeChecks {
  runtime::Checks all;
};

}  // namespace systolic
