#pragma once

#include <cstddef>
#include <memory>

namespace systolic {

struct Node;
struct Origin;
class SharedInputs;

// Null if nothing is known.
using OriginRef = std::shared_ptr<const Origin>;

// What a thread makes nodes with. Each thread has its own, so a pass, whose nodes nobody else sees, needs no lock.
class Builder {
 public:
  static Builder& current();

  Node* allocate();
  void free(Node* node);

  // Set by OriginScope and SharedInputs.
  const OriginRef* origin = nullptr;
  SharedInputs* shared_inputs = nullptr;

 private:
  struct Spare;
  struct Closer;

  // Freed nodes' memory. A step frees thousands at once and then makes as many, which is the worst case for malloc.
  Spare* spare_ = nullptr;
  size_t spare_count_ = 0;
  // False until the thread makes a node, and again once it is ending.
  bool keeps_spares_ = false;
};

}  // namespace systolic
