#include "passes/tuning/rewrite.h"

#include "ir/origin.h"

namespace systolic::tuning {
namespace {

using Rules = std::function<Rule(Region)>;

std::shared_ptr<const Program> rewrite_region(const Program& program, Region region, const Rules& rule_for) {
  const auto rewrite_function = [&](Op op, const std::shared_ptr<const Program>& function) {
    return rewrite_region(*function, op == Op::while_loop || op == Op::branch ? Region::control : Region::scalar,
                          rule_for);
  };
  return rebuilt(program, {rule_for(region), rewrite_function});
}

}  // namespace

std::shared_ptr<const Program> rebuilt(const Program& program, const ReplayHooks& hooks,
                                       const PositionRule& at_position) {
  OriginScope origin;
  origin.clear();
  const Values parameters = parameters_of(program.input_types());
  const auto result = program_of(parameters, replay(program, parameters, hooks, at_position));
  result->set_aliases(program.aliases());
  return result;
}

std::shared_ptr<const Program> rewrite(const Program& program, const Rules& rule_for) {
  return rewrite_region(program, Region::main, rule_for);
}

}  // namespace systolic::tuning
