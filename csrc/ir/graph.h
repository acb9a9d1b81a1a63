#pragma once

#include <span>
#include <vector>

#include "ir/value.h"

namespace systolic {

// A step's nodes outgrow the processor's cache, and a walk over them spends its time waiting for memory.
inline void prefetch(const Node& node) {
  constexpr size_t kLineBytes = 64;
  for (size_t at = 0; at < sizeof(Node); at += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const char*>(&node) + at);
}

// The nodes that some roots need, inputs before their users, in an order that depends on the dataflow alone.
// It lives in the nodes' scratch fields (`position`, `uses`), so only the latest Graph over a node is valid.
class Graph {
 public:
  // Nodes whose serial is below `first_own_serial` belong to an enclosing program and count as inputs of this one.
  // `parameters` become the first inputs whether or not a root needs them.
  explicit Graph(std::span<Node* const> roots, std::span<Node* const> parameters = {}, uint64_t first_own_serial = 0);

  const std::vector<Node*>& nodes() const { return nodes_; }
  // The nodes whose values come from outside.
  const std::vector<Node*>& inputs() const { return inputs_; }
  // Those that the runtime has hung checks on.
  const std::vector<Node*>& guarded_nodes() const { return guarded_nodes_; }
  bool contains(const Node& node) const { return node.walk == walk_; }
  bool is_input(const Node& node) const { return is_program_input(node.op) || node.serial < first_own_serial_; }
  // Whether something besides this graph's nodes holds the node, and so will want its value.
  static bool is_held_outside(const Node& node) { return node.references > node.uses; }

 private:
  void visit(Node* root);
  void append(Node* node);

  uint64_t walk_;
  uint64_t first_own_serial_;
  std::vector<Node*> nodes_;
  std::vector<Node*> inputs_;
  std::vector<Node*> guarded_nodes_;
  // A node, and how many of its inputs have been visited.
  std::vector<std::pair<Node*, size_t>> path_;
};

}  // namespace systolic
