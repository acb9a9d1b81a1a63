// Finds state that is updated by assignment, as in `weight.data = ...` or `average[name] = 0.9 * average[name] + ...`.
//
// Such an update frees one storage and makes another, so there are no old contents to go back to if it fails. A new
// storage is taken to succeed a freed one if it has the same type and is computed from that by a few ops.
// Everything here needs the Lock.
#pragma once

#include "runtime/storage.h"

namespace systolic::runtime {

// A freed storage whose contents pending work still uses. It keeps no node alive.
struct FreedState {
  // The serials of its contents, oldest first.
  SmallVector<uint64_t, 2> versions;
  // The serial of the first node that was made after it was freed.
  uint64_t death;
  // If it was freed by a training step's updates, the serial at which the backward pass ended. Else 0.
  uint64_t backward_end;
};

struct Assignment {
  DeviceStorage* successor;
  const FreedState* predecessor;
  Value last_contents;
};

// Each freed storage has at most one successor among `storages`.
std::vector<Assignment> find_assignments(std::span<DeviceStorage* const> storages, std::span<const FreedState> freed);

}  // namespace systolic::runtime
