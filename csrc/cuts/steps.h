// Follows a thread's training steps, for the loop rules and for undoing a step that fails.
//
// A step begins with an op that autograd records. It lasts through its backward pass and its updates, until autograd
// records an op after the graph was freed or a weight was written. Each batch whose gradients are accumulated is a
// step.
#pragma once

#include <optional>
#include <vector>

#include "cuts/planner.h"

namespace systolic::cuts {

// An op's place in autograd. A final backward pass frees its graph.
enum class OpKind : uint8_t { plain, forward, backward, final_backward, collective };

inline bool is_backward(OpKind kind) { return kind == OpKind::backward || kind == OpKind::final_backward; }

// Later than the serial of any node.
inline constexpr uint64_t kNever = UINT64_MAX;

// When an op is recorded: the index that its writes and checks get, and the serial that its first node will get.
struct Moment {
  OpIndex op = 0;
  uint64_t serial = 0;
};

struct TrainingStep {
  // The serial at its beginning, which also names it.
  uint64_t id = 0;
  OpIndex first_op = 0;
  // Its last op that autograd recorded or ran, or that wrote a weight.
  OpIndex last_op = 0;
  // Serials.
  uint64_t backward_start = kNever;
  uint64_t backward_end = kNever;
  // The last op of a backward pass that freed its graph.
  std::optional<OpIndex> final_backward = std::nullopt;
  // False for torch.func, whose forward pass looks like any other work.
  bool has_forward = false;
  bool has_updated_weights = false;
  // Whether it added to the gradients of earlier steps.
  bool accumulates = false;

  // What it has recorded since work last ran. The hash and the bytes leave out the updates.
  struct Pending {
    Moment start;
    uint64_t ops_hash = 0;
    int64_t written_bytes = 0;
  };
  std::optional<Pending> pending = std::nullopt;
};

class StepTracker {
 public:
  // Whether the coming op would end the current step, and begin another.
  bool begins_step(OpKind kind) const;
  void add_op(uint64_t op, OpKind kind, Moment now);
  // The latest op wrote to a storage.
  void wrote(int64_t bytes, bool is_weight, bool adds_to_gradient);
  void end_backward(uint64_t serial);
  // The work up to this op is being launched.
  void restart(OpIndex last);
  // After a failure, nothing more belongs to the current step.
  void abandon();

  // Null for none.
  const TrainingStep* current() const { return steps_.empty() ? nullptr : &steps_.back(); }
  // Whether the latest op was part of a forward or a backward pass.
  bool is_in_pass() const { return kind_ == OpKind::forward || is_backward(kind_); }
  bool is_backward_running() const { return is_backward_running_; }
  // The steps that have pending work, in order.
  std::vector<TrainingStep> pending() const;

 private:
  // Those of the window, and at least the latest.
  std::vector<TrainingStep> steps_;
  OpKind kind_ = OpKind::plain;
  Moment now_;
  // Of the window's first op, once it has come.
  std::optional<Moment> window_start_;
  bool is_backward_running_ = false;
};

}  // namespace systolic::cuts
