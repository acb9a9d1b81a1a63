#include "cuts/glue.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"

namespace systolic::cuts {
namespace {

using Instructions = std::vector<Instruction>;

constexpr int64_t kLargestArrayBytes = int64_t{1} << 30;

bool is_join(const Instruction& one) { return one.op == Op::concatenate && one.inputs.size() >= kLeastOperandsWritten; }

bool is_work(const Instruction& one) { return one.op != Op::parameter && one.op != Op::constant; }

// Cuts what `ends` need into small trees. Each depends only on the ops below it, so equal code gives equal trees.
std::vector<Piece> small_trees(const Instructions& all, const std::vector<int64_t>& ends, const Limits& limits) {
  std::vector<size_t> readers(all.size());
  for (const int64_t end : ends) readers[end] = 2;
  for (size_t i = all.size(); i-- > 0;) {
    for (const int64_t input : std::set(all[i].inputs.begin(), all[i].inputs.end())) readers[input] += readers[i] > 0;
  }
  std::vector<bool> is_cut(all.size());
  std::vector<size_t> sizes(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (readers[i] == 0 || !is_work(all[i])) continue;
    sizes[i] = 1;
    for (const int64_t input : all[i].inputs) sizes[i] += is_cut[input] ? 0 : sizes[input];
    if (is_join(all[i]) || (sizes[i] > limits.largest_glue_piece && all[i].op != Op::result)) {
      for (const int64_t input : all[i].inputs) is_cut[input] = is_work(all[input]);
      sizes[i] = 1;
    }
    is_cut[i] = !has_many_results(all[i].op) && (readers[i] > 1 || is_join(all[i]) || all[i].op == Op::result);
  }
  std::vector<Piece> pieces;
  for (size_t i = 0; i < all.size(); ++i) {
    if (is_cut[i]) pieces.push_back({i});
  }
  return pieces;
}

}  // namespace

bool GlueFinder::Trend::is_glue(const Program& program, size_t least_wirings, const Limits& limits) {
  programs.push_front(program.hash());
  wirings.push_front(program.wiring_hash());
  programs.resize(std::min(programs.size(), limits.programs_in_trend));
  wirings.resize(programs.size());
  const size_t distinct = std::set(wirings.begin(), wirings.end()).size();
  keeps_changing = distinct >= least_wirings || (keeps_changing && distinct > 1);
  return keeps_changing && std::ranges::count(programs, program.hash()) < limits.repeats_of_steady;
}

std::vector<Piece> GlueFinder::find(const Program& program, const Limits& limits) {
  const bool is_rest = std::exchange(expects_rest_, false);
  const Instructions all = program.instructions();
  std::set<Op> kinds;
  std::set<size_t> operand_counts;
  for (const Instruction& one : all) {
    // Which of these there are follows from sizes of 1.
    if (one.op != Op::reshape && one.op != Op::broadcast && one.op != Op::slice) kinds.insert(one.op);
    if (is_join(one)) operand_counts.insert(one.inputs.size());
  }
  // Small pieces store what one program would fuse, and the first ones of work that cannot fit would fill the memory.
  const auto is_huge = [&](const Instruction& one) {
    return is_work(one) && !moves_data(one.op) && one.type.bytes() > kLargestArrayBytes;
  };
  if (std::ranges::any_of(all, is_huge)) return {};
  if (all.size() < limits.least_glue && operand_counts.empty()) return {};
  uint64_t key = 0;
  for (const Op op : kinds) key = mix(key, static_cast<uint64_t>(op));
  Family* family = families_.find(key);
  if (family == nullptr) family = &families_.put(key, {operand_counts}, limits.remembered_wirings);
  std::erase_if(family->fixed_operand_counts, [&](size_t count) { return !operand_counts.contains(count); });

  std::vector<int64_t> ragged_joins;
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    if (is_join(all[i]) && !family->fixed_operand_counts.contains(all[i].inputs.size())) ragged_joins.push_back(i);
  }
  Trend& trend = ragged_joins.empty() ? family->without : family->with_ragged_joins;
  const bool is_ragged = is_rest || !ragged_joins.empty();
  if (!trend.is_glue(program, is_ragged ? limits.wirings_of_ragged_glue : limits.wirings_of_glue, limits)) return {};
  expects_rest_ = !ragged_joins.empty();
  return small_trees(all, ragged_joins.empty() ? program.outputs() : ragged_joins, limits);
}

}  // namespace systolic::cuts
