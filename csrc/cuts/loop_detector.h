// Finds where a loop's iterations end although the host reads nothing.
//
// The cuts must fall at the same place in every iteration of a loop, or each would make a new program; and never
// between a model's layers, which repeat just as iterations do. What tells the two apart is that an iteration goes
// back to the same storages. Four rules look at the window, which is the ops recorded since work last ran:
//   1. An op comes back to a state (a weight, a cache) that has been updated since the same op first used it. The
//      iteration ended with the last such update. This finds a training step as soon as the next one begins.
//   2. A forward pass follows a backward pass that freed its graph, as when gradients are accumulated. Within one
//      program XLA would run the forward passes first, and hold the activations of them all.
//   3. The ops repeat, and use the same storages again. A state that is used at even intervals suggests the period,
//      and each time the window doubles it is searched for one. Later windows that replay that period are cut too.
//   4. A window that has outgrown a bound is cut in any case. The bound grows with the state that it uses.
#pragma once

#include <unordered_map>
#include <vector>

#include "cuts/steps.h"

namespace systolic::cuts {

// What a LoopDetector remembers of one storage.
struct StorageUse {
  // Of the detector that made it, and among that one's storages.
  uint64_t detector = 0;
  uint64_t id = 0;
  OpIndex born = 0;
  OpIndex written = 0;
  // The first use in the current window.
  OpIndex first_used = 0;
  uint64_t first_use = 0;
  // The latest use of that kind, and how many in a row were `interval` apart.
  OpIndex last_used = 0;
  size_t interval = 0;
  size_t even_intervals = 0;
  bool is_state = false;
};

// It follows one thread. What other threads do with the same storages does not move its cuts.
class LoopDetector {
 public:
  // No two that share storages have the same `id`.
  LoopDetector(uint64_t id, const Limits& limits) : id_(id), limits_(limits) {}

  StorageUse new_storage() { return {.detector = id_, .id = ++storage_count_, .born = window_.now}; }

  // The coming op uses a storage. `use` tells ops, and ways of looking at the storage, apart. It is `lasting` if it
  // is on the device already, or is a parameter.
  void touch(StorageUse& storage, uint64_t use, bool lasting);
  // Brings the window up to date for the op whose storages were touched. Then either add_op() or restart() follows.
  void announce(uint64_t op, OpKind kind);
  // `serial` is the one that the op's first node will get.
  void add_op(size_t pending_storages, size_t weight, uint64_t serial);
  void wrote(StorageUse& storage);
  void restart(const Cut& cut);

  Window& window() { return window_; }
  StepTracker& steps() { return steps_; }

 private:
  struct Entry {
    uint64_t op = 0;
    // The oldest storage that the op used.
    uint64_t storage = 0;
    OpIndex storage_born = UINT64_MAX;
    size_t pending_storages = 0;
    OpKind kind = OpKind::plain;
  };
  struct Suggestion {
    size_t period = 0;
    size_t repeats = 0;
  };

  StorageUse& own_view_of(StorageUse& storage);
  void follow_period();
  void try_suggestion();
  void search_for_period();
  bool reuses_storages(size_t period) const;

  uint64_t id_;
  const Limits& limits_;
  Window window_;
  StepTracker steps_;
  OpIndex window_start_ = 1;
  uint64_t storage_count_ = 0;
  // Other threads' storages in this window.
  std::unordered_map<uint64_t, StorageUse> foreign_;
  std::vector<Entry> ops_;
  Entry coming_;
  size_t state_count_ = 0;
  OpIndex last_state_write_ = 0;
  // The first storage that rule 1 came back to. Only it may cut, so that the phase cannot drift.
  uint64_t anchor_ = 0;
  OpIndex last_autograd_op_ = 0;
  OpIndex last_op_outside_backward_ = 0;
  // From the coming op's storages.
  Suggestion suggested_;
  // Checking costs a period's length, so a period that failed waits that long.
  size_t refused_period_ = 0;
  OpIndex refused_at_ = 0;
  // The ops of one iteration of the loop that is being followed.
  std::vector<uint64_t> period_;
};

}  // namespace systolic::cuts
