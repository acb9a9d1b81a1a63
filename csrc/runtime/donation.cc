#include "runtime/donation.h"

#include "runtime/array.h"

namespace systolic::runtime {
namespace {

// A smaller buffer is donated only to its replacement: the saving would not be worth a program that differs with
// whether the user still holds some input.
constexpr int64_t kLeastBytesWorthReusing = 1 << 20;

}  // namespace

bool can_donate(const Node& input) {
  return input.op == Op::buffer && !Graph::is_held_outside(input) && input.array.use_count() == 1 &&
         input.array->buffer.use_count() <= 1;
}

std::vector<Alias> find_aliases(std::span<const Donor> donors, const ProgramIo& types) {
  std::vector<Alias> aliases;
  std::vector<bool> is_taken(types.outputs.size());
  const auto pair_up = [&](int64_t input, int64_t output) {
    if (is_taken[output] || *types.outputs[output] != *types.inputs[input]) return false;
    aliases.push_back({input, output});
    is_taken[output] = true;
    return true;
  };
  std::vector<int64_t> spare;
  for (int64_t i = 0; i < std::ssize(donors); ++i) {
    if (donors[i].replacement >= 0 && pair_up(i, donors[i].replacement)) continue;
    if (donors[i].is_free && types.inputs[i]->bytes() >= kLeastBytesWorthReusing) spare.push_back(i);
  }
  for (const int64_t input : spare) {
    for (int64_t output = 0; output < std::ssize(types.outputs) && !pair_up(input, output);) ++output;
  }
  return aliases;
}

}  // namespace systolic::runtime
