#include "passes/tuning/contractions.h"

#include <algorithm>
#include <unordered_map>

#include "base/hash.h"

namespace systolic::tuning {
namespace {

// Equal for instructions that XLA may merge, and for some more: it is blind to shapes, views and operands' order.
std::vector<uint64_t> loose_hashes(const std::vector<Instruction>& instructions) {
  std::vector<uint64_t> hashes;
  for (const Instruction& one : instructions) {
    const bool is_view = one.op == Op::reshape || one.op == Op::transpose || one.op == Op::broadcast ||
                         one.op == Op::convert || one.op == Op::neg || one.op == Op::constraint;
    uint64_t inputs = one.op == Op::parameter ? hashes.size() : 0;
    for (const int64_t input : one.inputs) inputs += hashes[input];
    // A marked product is merged with a plain one too.
    const auto attributes = one.op == Op::mul ? std::span<const int64_t>() : one.attributes;
    hashes.push_back(is_view ? inputs : mix(mix(static_cast<uint64_t>(one.op) << 56, inputs), attributes));
  }
  return hashes;
}

}  // namespace

std::vector<bool> find_contractions(const Program& program) {
  const std::vector<Instruction> instructions = program.instructions();
  const std::vector<uint64_t> hashes = loose_hashes(instructions);
  // How often each product, or a twin of it, is read.
  std::unordered_map<uint64_t, int> reads;
  const auto note_read = [&](int64_t position) {
    if (instructions[position].op == Op::mul) ++reads[hashes[position]];
  };
  for (const Instruction& reader : instructions) std::ranges::for_each(reader.inputs, note_read);
  std::ranges::for_each(program.outputs(), note_read);

  std::vector<bool> is_contractible(instructions.size());
  for (const Instruction& reader : instructions) {
    for (const int64_t input : reader.inputs) {
      const Instruction& product = instructions[input];
      if (product.op != Op::mul || product.attributes.empty() || !is_floating(product.type.dtype)) continue;
      const bool is_sum = (reader.op == Op::add || reader.op == Op::sub) && reader.type.numel() == product.type.numel();
      is_contractible[input] = (is_sum || reader.op == Op::reduce) && reads[hashes[input]] == 1;
    }
  }
  return is_contractible;
}

}  // namespace systolic::tuning
