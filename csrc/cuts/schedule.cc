#include "cuts/schedule.h"

namespace systolic::cuts {
namespace {

// Makes an instruction that cannot be padded a program of its own: its inputs come first, and then it.
std::vector<Piece> pieces_around(const Program& program, size_t obstacle) {
  const std::vector<Instruction> all = program.instructions();
  std::vector<Piece> pieces(2);
  for (const int64_t input : all[obstacle].inputs) {
    if (all[input].op != Op::constant) pieces[0].push_back(input);
  }
  if (!has_many_results(all[obstacle].op)) pieces[1].push_back(obstacle);
  for (size_t i = obstacle + 1; i < all.size(); ++i) {
    if (all[i].op == Op::result && static_cast<size_t>(all[i].inputs[0]) == obstacle) pieces[1].push_back(i);
  }
  return pieces;
}

}  // namespace

Schedule split(const std::shared_ptr<const Program>& program, Freedom freedom, History& history, const Limits& limits) {
  if (freedom.is_glue) {
    Limits always_padded = limits;
    always_padded.most_unlike_layers = 0;
    always_padded.repeats_for_exact = INT32_MAX;
    return split(program, {freedom.may_cut, freedom.may_pad}, history, always_padded);
  }
  // Each rank would decide from its own history, but all must launch the same program.
  if (program->has_collective()) return {};
  std::optional<Padding> padding = freedom.may_pad ? history.buckets.pad_as_before(program, limits) : std::nullopt;
  if (!padding && freedom.may_cut) {
    if (std::vector<Piece> pieces = history.glue.find(*program, limits); !pieces.empty())
      return {std::move(pieces), Reason::changing_ops};
    if (std::vector<Piece> pieces = history.stages.find(program, limits); !pieces.empty()) return {std::move(pieces)};
  }
  if (!padding) padding = freedom.may_pad ? history.buckets.pad(program, limits) : Padding{};
  if (padding->obstacle && freedom.may_cut) return {pieces_around(*program, *padding->obstacle), Reason::unpaddable_op};
  return {.padding = std::move(*padding)};
}

}  // namespace systolic::cuts
