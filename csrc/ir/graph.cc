#include "ir/graph.h"

#include <atomic>

namespace systolic {
namespace {

std::atomic<uint64_t> walk_count = 0;

}  // namespace

Graph::Graph(std::span<Node* const> roots, std::span<Node* const> parameters, uint64_t first_own_serial)
    : walk_(++walk_count), first_own_serial_(first_own_serial) {
  for (Node* parameter : parameters) visit(parameter);
  for (Node* root : roots) visit(root);
}

void Graph::visit(Node* root) {
  if (root->walk == walk_) return;
  path_.emplace_back(root, 0);
  while (!path_.empty()) {
    auto& [node, visited] = path_.back();
    if (visited < node->inputs.size() && !is_input(*node)) {
      Node* input = node->inputs[visited++];
      if (input->walk == walk_) continue;
      prefetch(*input);
      path_.emplace_back(input, 0);
      continue;
    }
    if (node->walk != walk_) append(node);
    path_.pop_back();
  }
}

void Graph::append(Node* node) {
  node->walk = walk_;
  node->position = static_cast<uint32_t>(nodes_.size());
  node->uses = 0;
  nodes_.push_back(node);
  if (node->checks) guarded_nodes_.push_back(node);
  if (is_input(*node)) {
    inputs_.push_back(node);
    return;
  }
  for (Node* input : node->inputs) ++input->uses;
  // All results come along, or one left behind would have the primitive run a second time.
  if (!node->extras) return;
  for (Node* result : node->extras->results) {
    if (result != nullptr) append(result);
  }
}

}  // namespace systolic
