#include "runtime/extraction.h"

#include <algorithm>

#include "ir/structure.h"
#include "runtime/transfers.h"

namespace systolic::runtime {

Extraction::Extraction(Batch batch) : batch_(std::move(batch)) {
  std::erase_if(batch_.checks, [](const auto& one) { return one->result != nullptr; });
  for (size_t i = 0; i < batch_.checks.size(); ++i) batch_.checks[i]->position = i;
  std::vector<Node*> unfinished;
  for (const Value& root : batch_.roots) {
    if (root.op() == Op::number) become_buffer(*root.node(), unsent_number(root));
    if (!root.is_computed()) unfinished.push_back(root.node());
  }
  if (unfinished.empty() && batch_.checks.empty()) return;
  std::vector<Node*> roots = walk(unfinished);
  while (take_hanging_checks()) roots = walk(unfinished);
  // A check lets go of its worst offset when it is launched.
  for (const auto& one : batch_.checks) ++one->worst_offset.node()->uses;
  for (const Node* root : roots) mesh_ = std::max(mesh_, root->mesh);
  find_outputs(roots);
  find_donors();
  program_ = std::make_shared<const Program>(*graph_, outputs_, find_aliases(donors_, types_));
}

std::vector<Node*> Extraction::walk(const std::vector<Node*>& unfinished) {
  std::vector<Node*> roots = unfinished;
  if (!batch_.checks.empty()) {
    Values offsets;
    for (const auto& one : batch_.checks) offsets.push_back(one->worst_offset);
    check_results_ = stack(offsets, 0);
    roots.push_back(check_results_.node());
  }
  graph_.emplace(roots);
  return roots;
}

bool Extraction::take_hanging_checks() {
  Checks& checks = batch_.checks;
  const size_t count = checks.size();
  for (const Node* node : graph_->guarded_nodes()) {
    has_guarded_nodes_ = true;
    for (const auto& one : node->checks->all) {
      if (one->result || (one->position < checks.size() && checks[one->position] == one)) continue;
      one->position = checks.size();
      checks.push_back(one);
    }
  }
  return checks.size() > count;
}

void Extraction::find_outputs(const std::vector<Node*>& roots) {
  std::vector<bool> is_root(graph_->nodes().size());
  for (const Node* root : roots) is_root[root->position] = true;
  for (Node* node : graph_->nodes()) {
    if (!Graph::is_held_outside(*node) || graph_->is_input(*node) || has_many_results(node->op)) continue;
    if (node->op == Op::constant && !is_root[node->position]) continue;
    outputs_.push_back(node);
    types_.outputs.push_back(&node->type);
  }
}

void Extraction::find_donors() {
  const std::vector<Node*>& inputs = graph_->inputs();
  const auto index_in = [](const std::vector<Node*>& nodes, const Node* node) {
    return std::ranges::lower_bound(nodes, node->position, {}, &Node::position) - nodes.begin();
  };
  donors_.resize(inputs.size());
  replaces_.resize(outputs_.size());
  for (DeviceStorage* storage : batch_.storages) {
    if (!storage->is_pending() || !storage->past().backup.defined()) continue;
    const Node* next = storage->contents().node();
    const int64_t output = graph_->contains(*next) ? index_in(outputs_, next) : std::ssize(outputs_);
    if (output == std::ssize(outputs_) || outputs_[output] != next) continue;
    replaces_[output] = true;
    Node* backup = storage->past().backup.node();
    if (!graph_->contains(*backup)) {
      overwritten_.push_back(storage);
      continue;
    }
    // The storage lets go of its backup once the launch has begun.
    ++backup->uses;
    int64_t& replacement = donors_[index_in(inputs, backup)].replacement;
    if (replacement < 0 || output < replacement) replacement = output;
  }
  types_.inputs.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    check(inputs[i]->op != Op::parameter,
          "the value of a tensor cannot be read while a function of it is being traced");
    // On a mesh, an output that takes over an input gets its sharding too.
    donors_[i].is_free = mesh_ == 0 && can_donate(*inputs[i]);
    types_.inputs.push_back(&inputs[i]->type);
  }
}

}  // namespace systolic::runtime
