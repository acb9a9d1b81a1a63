#include "passes/tuning/tuning.h"

#include "passes/tuning/float_semantics.h"
#include "passes/tuning/rules.h"
#include "passes/tuning/shared_values.h"

namespace systolic::tuning {

std::shared_ptr<const Program> tuned(const Program& program, Platform platform) {
  std::vector<Rule> rules{one_hot_sum_as_pick};
  // These cut and merge axes, which on a mesh would move data between devices.
  const bool is_alone_on_cpu = platform == Platform::cpu && !program.placement();
  if (is_alone_on_cpu) rules.emplace_back(convolution_as_product);
  if (platform == Platform::cpu) rules.insert(rules.end(), {product_of_wide_operands, sine_computed_once});
  if (is_alone_on_cpu) {
    rules.insert(rules.end(), {column_sums_by_eighths, extreme_by_halves, concatenation_in_groups});
  }
  if (platform == Platform::cpu) rules.emplace_back(pool_gradient_by_position);
  if (platform == Platform::tpu) rules.emplace_back(random_bits_by_element);
  rules.emplace_back(update_finished_before_write);
  const Rule all = [&](Value node) {
    for (const Rule& rule : rules) node = rule(node);
    return node;
  };
  const auto exact = with_exact_floats(*rewrite(program, [&](Region) { return all; }));
  const auto result =
      std::make_shared<Program>(platform == Platform::cpu ? *with_shared_values_stored(*exact) : *exact);
  result->set_placement(program.placement());
  return result;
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
