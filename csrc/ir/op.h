#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace systolic {

// Primitives that work element by element and broadcast their inputs as NumPy does: X(enumerator, MLIR name).
#define SYSTOLIC_UNARY_OPS(X)                       \
  X(neg, "stablehlo.negate")                        \
  X(sign, "stablehlo.sign")                         \
  X(floor, "stablehlo.floor")                       \
  X(ceil, "stablehlo.ceil")                         \
  X(round_even, "stablehlo.round_nearest_even")     \
  X(exp, "stablehlo.exponential")                   \
  X(expm1, "stablehlo.exponential_minus_one")       \
  X(log, "stablehlo.log")                           \
  X(log1p, "stablehlo.log_plus_one")                \
  X(logistic, "stablehlo.logistic")                 \
  X(sqrt, "stablehlo.sqrt")                         \
  X(rsqrt, "stablehlo.rsqrt")                       \
  X(cbrt, "stablehlo.cbrt")                         \
  X(sin, "stablehlo.sine")                          \
  X(cos, "stablehlo.cosine")                        \
  X(tan, "stablehlo.tan")                           \
  X(tanh, "stablehlo.tanh")                         \
  X(bit_not, "stablehlo.not")                       \
  X(popcount, "stablehlo.popcnt")                   \
  X(leading_zeros, "stablehlo.count_leading_zeros") \
  X(rough_erf, "chlo.erf")                          \
  X(erfc, "chlo.erfc")                              \
  X(erf_inv, "chlo.erf_inv")                        \
  X(lgamma, "chlo.lgamma")                          \
  X(digamma, "chlo.digamma")                        \
  X(bessel_i1e, "chlo.bessel_i1e")                  \
  X(asin, "chlo.asin")                              \
  X(acos, "chlo.acos")                              \
  X(atan, "chlo.atan")                              \
  X(sinh, "chlo.sinh")                              \
  X(cosh, "chlo.cosh")                              \
  X(asinh, "chlo.asinh")                            \
  X(acosh, "chlo.acosh")                            \
  X(atanh, "chlo.atanh")

#define SYSTOLIC_BINARY_OPS(X)                              \
  X(add, "stablehlo.add")                                   \
  X(sub, "stablehlo.subtract")                              \
  X(mul, "stablehlo.multiply")                              \
  X(div, "stablehlo.divide")                                \
  X(rem, "stablehlo.remainder")                             \
  X(pow, "stablehlo.power")                                 \
  X(maximum, "stablehlo.maximum")                           \
  X(minimum, "stablehlo.minimum")                           \
  X(atan2, "stablehlo.atan2")                               \
  X(bit_and, "stablehlo.and")                               \
  X(bit_or, "stablehlo.or")                                 \
  X(bit_xor, "stablehlo.xor")                               \
  X(shift_left, "stablehlo.shift_left")                     \
  X(shift_right_signed, "stablehlo.shift_right_arithmetic") \
  X(shift_right_logical, "stablehlo.shift_right_logical")   \
  X(next_after, "chlo.next_after")                          \
  X(zeta, "chlo.zeta")                                      \
  X(polygamma, "chlo.polygamma")

// Elementwise too, but the result's dtype need not be the inputs'.
#define SYSTOLIC_RETYPING_OPS(X)      \
  X(abs, "stablehlo.abs")             \
  X(real, "stablehlo.real")           \
  X(imag, "stablehlo.imag")           \
  X(complex, "stablehlo.complex")     \
  X(is_finite, "stablehlo.is_finite") \
  X(convert, "stablehlo.convert")     \
  X(compare, "stablehlo.compare")     \
  X(select, "stablehlo.select")

enum class Op : uint8_t {
#define SYSTOLIC_ENUMERATOR(name, mlir) name,
  SYSTOLIC_UNARY_OPS(SYSTOLIC_ENUMERATOR) SYSTOLIC_BINARY_OPS(SYSTOLIC_ENUMERATOR)
      SYSTOLIC_RETYPING_OPS(SYSTOLIC_ENUMERATOR)
#undef SYSTOLIC_ENUMERATOR

  // What a program receives: data on the device, a host number sent at launch, an argument of a traced function.
  buffer,
  number,
  parameter,

  constant,
  iota,
  bitcast,
  // The identity, with the wish that its result be sharded in a certain way.
  constraint,
  broadcast,
  reshape,
  transpose,
  reverse,
  slice,
  dynamic_slice,
  dynamic_update_slice,
  pad,
  concatenate,
  gather,
  scatter,
  reduce,
  reduce_window,
  select_and_scatter,
  dot,
  convolution,
  fft,
  cholesky,
  triangular_solve,

  // One result of a primitive that has several. Those follow.
  result,
  reduce_many,
  reduce_window_many,
  sort,
  top_k,
  random_bits,
  custom_call,
  barrier,
  collective,
  while_loop,
  branch,
  call,
};

// What kind of primitive an op is.
struct OpTraits {
  bool is_elementwise = false;
  bool is_program_input = false;
  // It makes or moves elements, and combines none.
  bool moves_data = false;
  bool has_many_results = false;
};

inline constexpr auto kOpTraits = [] {
  std::array<OpTraits, UINT8_MAX + 1> table{};
  const auto mark = [&](bool OpTraits::* trait, std::initializer_list<Op> ops) {
    for (const Op op : ops) table[static_cast<uint8_t>(op)].*trait = true;
  };
#define SYSTOLIC_OP(name, mlir) Op::name,
  mark(&OpTraits::is_elementwise,
       {SYSTOLIC_UNARY_OPS(SYSTOLIC_OP) SYSTOLIC_BINARY_OPS(SYSTOLIC_OP) SYSTOLIC_RETYPING_OPS(SYSTOLIC_OP)});
#undef SYSTOLIC_OP
  mark(&OpTraits::is_program_input, {Op::buffer, Op::number, Op::parameter});
  mark(&OpTraits::moves_data,
       {Op::constant, Op::iota, Op::bitcast, Op::constraint, Op::broadcast, Op::reshape, Op::transpose, Op::reverse,
        Op::slice, Op::dynamic_slice, Op::dynamic_update_slice, Op::pad, Op::concatenate, Op::gather});
  mark(&OpTraits::has_many_results,
       {Op::reduce_many, Op::reduce_window_many, Op::sort, Op::top_k, Op::random_bits, Op::custom_call, Op::barrier,
        Op::collective, Op::while_loop, Op::branch, Op::call});
  return table;
}();

inline bool is_elementwise(Op op) { return kOpTraits[static_cast<uint8_t>(op)].is_elementwise; }
inline bool is_program_input(Op op) { return kOpTraits[static_cast<uint8_t>(op)].is_program_input; }
inline bool moves_data(Op op) { return kOpTraits[static_cast<uint8_t>(op)].moves_data; }
inline bool has_many_results(Op op) { return kOpTraits[static_cast<uint8_t>(op)].has_many_results; }

}  // namespace systolic
