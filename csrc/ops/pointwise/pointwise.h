// What the ops that work element by element share: promotion, the dtypes that they take, and computing wide.
#pragma once

#include <limits>

#include "ops/support/lowering.h"

namespace systolic::ops {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

// The dtypes that an op takes. base/type.h has more.
using DTypeTest = bool (*)(DType);
inline bool any_dtype(DType) { return true; }
inline bool not_bool(DType t) { return t != DType::pred; }
inline bool not_complex(DType t) { return !is_complex(t); }
inline bool is_exact(DType t) { return !is_inexact(t); }
inline bool is_real_number(DType t) { return is_integer(t) || is_floating(t); }
inline bool is_wide_float(DType t) { return t == DType::f32 || t == DType::f64; }

inline DType supported(DType dtype, DTypeTest takes) {
  check_dtype(takes(dtype), dtype);
  return dtype;
}

// A user's number as an input, refused if the dtype cannot hold it. Arithmetic wraps such a number around instead.
Value checked_input(const Number& number, DType dtype);
inline Value stored_as(const Operand& value, DType dtype) {
  return value.is_number() ? checked_input(value.number(), dtype) : value.to(dtype);
}

// An operand of arithmetic in `dtype`, widened. A scalar keeps its precision: 1e-8 is zero as a float16.
inline Value wide_operand(const Operand& operand, DType dtype) {
  return operand.shape().empty() ? operand.to(compute_type(dtype)) : widen(operand.to(dtype));
}

// One arithmetic primitive in `dtype`. On two arrays it rounds once anyway, so they need no widening.
using Primitive = Value (*)(const Operand&, const Operand&);
Value arithmetic(Primitive primitive, const Operand& a, const Operand& b, DType dtype);

// The formula of the operands as `dtype`, computed wide and rounded once.
template <class Formula, class... Operands>
Value computed_as(DType dtype, const Formula& formula, const Operands&... operands) {
  return formula(widen(operands.to(dtype))...).to(dtype);
}

// Whether integers and bool become the default float, as for sin.
enum class Integers : uint8_t { stay, become_float };

// An op that is one formula of its promoted and widened operands.
struct Unary {
  Value (*formula)(const Value&);
  DTypeTest takes;
  Integers integers = Integers::stay;

  Value operator()(const Value& x) const;
};

struct Binary {
  Value (*formula)(const Value&, const Value&);
  DTypeTest takes;
  Integers integers = Integers::stay;

  Value operator()(const Operand& a, const Operand& b) const;
};

inline Unary float_op(Value (*formula)(const Value&), DTypeTest takes) {
  return {formula, takes, Integers::become_float};
}
inline Binary float_op(Value (*formula)(const Value&, const Value&), DTypeTest takes) {
  return {formula, takes, Integers::become_float};
}

// A Lowering whose result is laid out like its operands.
struct Pointwise : Lowering {
  template <class F>
  Pointwise(std::string_view names, F function) : Lowering(names, std::move(function), Strides::elementwise) {}
  // Compiled once, not in every file that has a table of these.
  Pointwise(std::string_view names, Unary op);
  Pointwise(std::string_view names, Binary op);
};

}  // namespace systolic::ops
