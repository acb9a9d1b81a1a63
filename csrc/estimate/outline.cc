#include "estimate/outline.h"

#include <map>

#include "ir/replay.h"

namespace systolic::estimate {
namespace {

Op op_of(const Outline::Line& line) {
#define SYSTOLIC_ENTRY(name, mlir) {mlir, Op::name},
  static const std::map<std::string_view, Op> kOps{
      SYSTOLIC_UNARY_OPS(SYSTOLIC_ENTRY) SYSTOLIC_BINARY_OPS(SYSTOLIC_ENTRY)
          SYSTOLIC_RETYPING_OPS(SYSTOLIC_ENTRY){"parameter", Op::parameter},
      {"stablehlo.constant", Op::constant},
      {"stablehlo.iota", Op::iota},
      {"stablehlo.bitcast_convert", Op::bitcast},
      {"stablehlo.broadcast_in_dim", Op::broadcast},
      {"stablehlo.reshape", Op::reshape},
      {"stablehlo.transpose", Op::transpose},
      {"stablehlo.reverse", Op::reverse},
      {"stablehlo.slice", Op::slice},
      {"stablehlo.dynamic_slice", Op::dynamic_slice},
      {"stablehlo.dynamic_update_slice", Op::dynamic_update_slice},
      {"stablehlo.pad", Op::pad},
      {"stablehlo.concatenate", Op::concatenate},
      {"stablehlo.gather", Op::gather},
      {"stablehlo.scatter", Op::scatter},
      {"stablehlo.reduce", Op::reduce},
      {"stablehlo.reduce_window", Op::reduce_window},
      {"stablehlo.select_and_scatter", Op::select_and_scatter},
      {"stablehlo.dot_general", Op::dot},
      {"stablehlo.convolution", Op::convolution},
      {"stablehlo.sort", Op::sort},
      {"stablehlo.rng_bit_generator", Op::random_bits},
      {"stablehlo.optimization_barrier", Op::barrier},
      {"stablehlo.all_reduce", Op::collective},
      {"stablehlo.all_gather", Op::collective},
      {"stablehlo.reduce_scatter", Op::collective},
      {"stablehlo.while", Op::while_loop},
  };
#undef SYSTOLIC_ENTRY
  const auto found = kOps.find(line.name);
  check_value(found != kOps.end(), "the estimate cannot read the op ", line.name);
  if (line.types.size() > 1 && found->second == Op::reduce) return Op::reduce_many;
  return line.types.size() > 1 && found->second == Op::reduce_window ? Op::reduce_window_many : found->second;
}

}  // namespace

DType dtype_named(std::string_view name) {
  for (auto code = static_cast<uint8_t>(DType::pred); code <= static_cast<uint8_t>(DType::c128); ++code) {
    if (mlir_name(DType{code}) == name) return DType{code};
  }
  fail(ErrorKind::value, "the estimate cannot read the type ", name);
}

std::shared_ptr<Program> program_of(const Outline& outline) {
  std::map<size_t, Value> values;
  const auto values_of = [&](const std::vector<size_t>& numbers) {
    Values some;
    for (const size_t number : numbers) some.push_back(values.at(number));
    return some;
  };
  Values parameters;
  for (const Outline::Line& line : outline.lines) {
    const Op op = op_of(line);
    const Dims attributes(std::span{line.attributes});
    std::vector<std::shared_ptr<const Program>> functions;
    for (const Outline& function : line.functions) functions.push_back(program_of(function));
    const Values results = has_many_results(op)
                               ? make_nodes(op, line.types, values_of(line.operands), attributes, std::move(functions))
                               : Values{make_node(op, line.types[0], values_of(line.operands), attributes)};
    if (op == Op::parameter) parameters.push_back(results[0]);
    for (size_t i = 0; i < results.size(); ++i) values[line.results[i]] = results[i];
  }
  return systolic::program_of(parameters, values_of(outline.outputs));
}

}  // namespace systolic::estimate
