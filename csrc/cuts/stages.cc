#include "cuts/stages.h"

#include <algorithm>

namespace systolic::cuts {
namespace {

using enum StageFinder::Stage;
using Stages = std::vector<StageFinder::Stage>;
using Instructions = std::vector<Instruction>;

// What an instruction costs to compile, roughly.
int64_t weight(const Instruction& one, const Limits& limits) {
  if (one.op == Op::parameter || one.op == Op::constant || one.op == Op::result) return 0;
  if (one.op == Op::call) return limits.product_weight + static_cast<int64_t>(one.functions[0]->size());
  return one.op == Op::dot || one.op == Op::convolution ? limits.product_weight : 1;
}

// The instructions that are not as they were, or that use a value whose type is not.
std::vector<bool> find_changed(const Instructions& now, const Instructions& before) {
  std::vector<bool> changed(now.size());
  const auto is_retyped = [&](size_t i) { return now[i].type != before[i].type; };
  for (size_t i = 0; i < now.size(); ++i) {
    changed[i] = now[i].op != Op::parameter && (is_retyped(i) || std::ranges::any_of(now[i].inputs, is_retyped) ||
                                                !std::ranges::equal(now[i].attributes, before[i].attributes));
  }
  return changed;
}

// Whether the two ask for the same shardings. Otherwise they could share no executable, and a cut at what differs would
// part each value from its constraint, so that it left its program whole.
bool is_sharded_alike(const Instructions& now, const Instructions& before) {
  return std::ranges::equal(now, before, [](const Instruction& a, const Instruction& b) {
    return a.op != Op::constraint || std::ranges::equal(a.attributes, b.attributes);
  });
}

Stages assign_stages(const Instructions& all, const std::vector<bool>& changed, const Limits& limits) {
  Stages stages(all.size(), kSteady);
  std::vector<int64_t> depth(all.size(), 0);
  for (size_t i = 0; i < all.size(); ++i) {
    for (const int64_t input : all[i].inputs) {
      depth[i] = std::max(depth[i], depth[input]);
      if (stages[input] == kAfter) stages[i] = kAfter;
    }
    depth[i] += weight(all[i], limits);
    if (changed[i] && stages[i] != kAfter) stages[i] = depth[i] <= limits.prelude_depth ? kBefore : kAfter;
  }
  int64_t steady_weight = 0;
  int64_t other_weight = 0;
  for (size_t i = all.size(); i-- > 0;) {
    for (const int64_t input : all[i].inputs) {
      if (stages[i] == kBefore) stages[input] = kBefore;
    }
    (stages[i] == kSteady ? steady_weight : other_weight) += weight(all[i], limits);
  }
  const bool pays = other_weight > 0 && steady_weight >= std::max(limits.least_steady_weight, 2 * other_weight);
  return pays ? stages : Stages{};
}

// What each of the first two stages must leave behind.
std::vector<Piece> pieces_of(const Program& program, const Instructions& all, const Stages& stages) {
  std::vector<bool> is_wanted(all.size());
  for (const int64_t output : program.outputs()) is_wanted[output] = true;
  for (size_t i = 0; i < all.size(); ++i) {
    for (const int64_t input : all[i].inputs) {
      if (stages[input] < stages[i]) is_wanted[input] = true;
    }
  }
  std::vector<Piece> pieces(kAfter);
  for (size_t i = 0; i < all.size(); ++i) {
    const bool is_work = all[i].op != Op::parameter && all[i].op != Op::constant && !has_many_results(all[i].op);
    if (is_work && is_wanted[i] && stages[i] != kAfter) pieces[stages[i]].push_back(i);
  }
  return pieces;
}

}  // namespace

std::vector<Piece> StageFinder::find(const std::shared_ptr<const Program>& program, const Limits& limits) {
  Stages stages;
  std::vector<Piece> pieces;
  if (const Seen* seen = by_wiring_.find(program->wiring_hash());
      seen != nullptr && seen->program->size() == program->size()) {
    const Instructions all = program->instructions();
    const Instructions before = seen->program->instructions();
    const std::vector<bool> changed = find_changed(all, before);
    // The cut stays where it was for as long as it serves, since moving it would make a new steady program.
    bool serves = !seen->stages.empty();
    for (size_t i = 0; serves && i < changed.size(); ++i) serves = !changed[i] || seen->stages[i] != kSteady;
    if (is_sharded_alike(all, before)) stages = serves ? seen->stages : assign_stages(all, changed, limits);
    if (!stages.empty()) pieces = pieces_of(*program, all, stages);
  }
  by_wiring_.put(program->wiring_hash(), {program, stages}, limits.remembered_wirings);
  return pieces;
}

}  // namespace systolic::cuts
