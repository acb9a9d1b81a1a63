// Keeps the tensors that already exist from being changed by work whose checks fail.
//
// The host hears of a failed check only after the program has run. So each such write selects, in that program, between
// the new contents and the old. A write is conditional on the checks that lead to its value. In a training step it is
// also conditional on the step's earlier checks, since the CPU would have raised before it got there.
// Everything here needs the Lock.
#pragma once

#include <map>

#include "cuts/steps.h"
#include "ir/program.h"
#include "runtime/checks.h"
#include "runtime/storage.h"

namespace systolic::runtime {

// `after` if `condition` holds, and else `before`, which has as many bytes. A write of a few rows still costs those.
Value written_if(const Value& condition, const Value& after, const Value& before);

// The input that a node of written_if() keeps when its condition fails.
const Node& kept_input(const Node& write);

// An output of a traced function that overwrites one of its inputs.
struct TracedWrite {
  size_t output;
  size_t input;
  // Puts the input's axes in the output's order.
  Dims axes;
};
// The same function with one more input, a condition for all of `writes`. They also depend on the function's earlier
// checks, whose worst offsets are its last outputs.
Function with_conditional_writes(const Function& function, std::span<const TracedWrite> writes,
                                 std::span<const std::shared_ptr<const CheckSpec>> checks);

// One thread's checks that are not known to have passed.
class OpenChecks {
 public:
  explicit OpenChecks(const cuts::StepTracker& steps) : steps_(steps) {}

  bool is_empty() const {
    return unlaunched_.empty() && doubts_.empty() && !earlier_in_step_.defined() && !previous_gradients_;
  }
  // An assertion has no result, and stands before everything that follows it.
  void add(const std::shared_ptr<Check>& check, bool is_assertion);

  // What must hold for a value that depends on checks from `oldest` on to be written. Undefined if nothing must.
  Value condition(uint64_t oldest);
  // What the storage should hold in place of `contents`. `lasts_since` is the serial before which a storage is too old
  // to be the temporary of a composite op.
  Value filter_write(const DeviceStorage& storage, const Value& contents, cuts::OpIndex now, uint64_t lasts_since);
  // For a gradient that the previous step created: its contents, or zeros if that step has failed. Else undefined.
  Value filter_gradient(const DeviceStorage& storage) const;

  // Call it just before the next step begins.
  void end_step();
  // The checks up to this op are about to be launched.
  void launch_up_to(cuts::OpIndex last);
  // What later programs of the step need, and so the coming one must compute. It may be undefined.
  const Value& carried() const { return earlier_in_step_; }

  // Where the results are of the launched checks that decide the steps before the current one.
  Taints of_earlier_steps() const;
  bool has_step_failed() const;
  // The steps whose checks are now known to have failed. If `keeps_conditions`, passed ones stay in the programs.
  std::vector<uint64_t> take_failed_steps(bool keeps_conditions);
  // After work could not run. Its checks still hang on the values that they guard.
  void drop_unlaunched(bool with_step);

 private:
  struct Unlaunched {
    std::shared_ptr<Check> check;
    uint64_t serial;
    Value has_passed;
  };
  struct Conjunction {
    Value holds;
    size_t end;
  };
  // A check that decides whether a step counts.
  struct Doubt {
    uint64_t step;
    std::shared_ptr<Check> check;
  };
  struct Gradients {
    uint64_t step;
    // The serials between which they were created.
    uint64_t from;
    uint64_t to;
    Value are_sound;
    bool has_failed = false;
  };

  void join_step(uint64_t oldest);
  Value all_from(uint64_t oldest);
  // Moves the step's checks up to this op into `earlier_in_step_` and `doubts_`.
  void carry(cuts::OpIndex last);
  void forget_step();

  const cuts::StepTracker& steps_;
  std::vector<Unlaunched> unlaunched_;
  // By the position of their first check.
  std::map<size_t, Conjunction> conjunctions_;
  uint64_t oldest_assertion_ = cuts::kNever;
  // The serial of the current step's first check, and whether those that have been launched passed.
  uint64_t oldest_in_step_ = cuts::kNever;
  Value earlier_in_step_;
  std::optional<Gradients> previous_gradients_;
  std::vector<Doubt> doubts_;
};

}  // namespace systolic::runtime
