#include "passes/tuning/tuning.h"

#include "passes/tuning/float_semantics.h"
#include "passes/tuning/rules.h"
#include "passes/tuning/shared_values.h"

namespace systolic::tuning {

std::shared_ptr<const Program> tuned(const Program& program, Platform platform) {
  std::vector<Rule> rules{one_hot_sum_as_pick};
  if (platform == Platform::cpu)
    rules.insert(rules.end(),
                 {convolution_as_product, product_of_wide_operands, column_sums_by_eighths, extreme_by_halves,
                  pool_gradient_by_position, sine_computed_once, concatenation_in_groups});
  if (platform == Platform::tpu) rules.emplace_back(random_bits_by_element);
  rules.emplace_back(update_finished_before_write);
  const Rule all = [&](Value node) {
    for (const Rule& rule : rules) node = rule(node);
    return node;
  };
  const auto exact = with_exact_floats(*rewrite(program, [&](Region) { return all; }));
  return platform == Platform::cpu ? with_shared_values_stored(*exact) : exact;
}

int64_t longest_fusible_chain(const Program& program) {
  std::vector<int64_t> lengths;
  for (const Instruction& instruction : program.instructions()) {
    int64_t length = 0;
    if (is_elementwise(instruction.op) || moves_data(instruction.op)) {
      for (const int64_t input : instruction.inputs) length = std::max(length, lengths[input]);
    }
    lengths.push_back(length + (is_elementwise(instruction.op) ? 1 : 0));
  }
  return lengths.empty() ? 0 : std::ranges::max(lengths);
}

}  // namespace systolic::tuning
