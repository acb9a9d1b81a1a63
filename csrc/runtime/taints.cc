#include "runtime/taints.h"

#include <algorithm>
#include <map>

#include "runtime/conditional_writes.h"

namespace systolic::runtime {
namespace {

// Whether a value that is computed from one with this taint still needs it.
bool matters(const Taint& taint) {
  if (!taint.outcome->is_settled()) return true;
  return taint.outcome->check_failure(taint.checks) && (taint.is_lasting || !taint.outcome->was_told());
}

// The checks that lead to a node, and those of them that do so other than through a conditional write.
struct Dependence {
  CheckMask all = 0;
  CheckMask spoiling = 0;
};

// The taints that come into a program. Each gets one of the bits that its own checks leave, and the last is shared.
class Inherited {
 public:
  CheckMask bit_for(const std::shared_ptr<const Taints>& taints) {
    if (!taints) return 0;
    const auto [entry, is_new] = bits_.try_emplace(taints.get(), 0);
    if (is_new && std::ranges::any_of(*taints, matters)) {
      entry->second = CheckMask{1} << std::min<size_t>(kCheckBits + in_order_.size(), 63);
      in_order_.push_back(taints.get());
    }
    return entry->second;
  }

  void add_to(Taints& all, CheckMask mask, bool may_last) const {
    for (const Taints* taints : in_order_) {
      if ((mask & bits_.at(taints)) == 0) continue;
      for (Taint one : *taints) {
        one.is_lasting &= may_last;
        if (!matters(one)) continue;
        const auto same = std::ranges::find_if(all, [&](const Taint& other) {
          return other.outcome == one.outcome && other.is_lasting == one.is_lasting;
        });
        same == all.end() ? all.push_back(std::move(one)) : void(same->checks |= one.checks);
      }
    }
  }

  bool is_empty() const { return in_order_.empty(); }

 private:
  std::map<const Taints*, CheckMask> bits_;
  std::vector<const Taints*> in_order_;
};

}  // namespace

std::vector<std::shared_ptr<const Taints>> taints_of_outputs(const Extraction& work,
                                                             const std::shared_ptr<Outcome>& outcome) {
  const Graph& graph = work.graph();
  Inherited inherited;
  for (const Node* input : graph.inputs()) {
    if (input->op == Op::buffer) inherited.bit_for(input->array->taints);
  }
  if (inherited.is_empty() && !work.has_guarded_nodes()) return {};

  std::vector<Dependence> dependences(graph.nodes().size());
  for (const Node* node : graph.nodes()) {
    CheckMask own = node->op == Op::buffer ? inherited.bit_for(node->array->taints) : 0;
    for (const auto& one : node->checks ? std::span(node->checks->all) : std::span<const std::shared_ptr<Check>>())
      own |= one->result ? inherited.bit_for(one->result) : check_bit(one->position);
    auto& [all, spoiling] = dependences[node->position] = {own, own};
    for (const Node* input : node->inputs) {
      all |= dependences[input->position].all;
      spoiling |= dependences[input->position].spoiling;
    }
    if (node->is_conditional_write) spoiling = dependences[kept_input(*node).position].spoiling;
  }

  std::vector<std::shared_ptr<const Taints>> results;
  std::map<std::pair<CheckMask, CheckMask>, std::shared_ptr<const Taints>> known;
  for (size_t i = 0; i < work.outputs().size(); ++i) {
    const auto [all, spoiling] = dependences[work.outputs()[i]->position];
    const CheckMask lasting = work.replaces_a_value(i) ? 0 : spoiling;
    const auto [entry, is_new] = known.try_emplace({all, lasting});
    if (is_new) {
      Taints taints;
      for (const auto& [mask, may_last] : {std::pair(lasting, true), std::pair(all & ~lasting, false)}) {
        inherited.add_to(taints, mask, may_last);
        if (const CheckMask own = mask % (CheckMask{1} << kCheckBits); own != 0)
          taints.push_back({outcome, own, may_last});
      }
      if (!taints.empty()) entry->second = std::make_shared<const Taints>(std::move(taints));
    }
    results.push_back(entry->second);
  }
  return results;
}

std::optional<Error> failure_among(const Taints& taints) {
  std::optional<Error> first;
  for (const auto& [outcome, checks, is_lasting] : taints) {
    outcome->settle();
    std::optional<Error> error = outcome->check_failure(checks);
    if (error && (outcome->tell_this_thread() || is_lasting) && !first) first = std::move(error);
  }
  return first;
}

}  // namespace systolic::runtime
