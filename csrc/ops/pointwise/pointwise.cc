#include "ops/pointwise/pointwise.h"

#include <cmath>

namespace systolic::ops {
namespace {

bool fits(const Number& number, DType dtype) {
  if (dtype == DType::pred) return true;
  if (is_complex(dtype)) return fits(number.real(), real_type(dtype)) && fits(number.imag(), real_type(dtype));
  if (number.imag() != 0) return false;
  const double value = number.real();
  if (is_floating(dtype)) return !std::isfinite(value) || std::abs(value) <= largest_finite(dtype);
  if (number.is_integral() && byte_width(dtype) == 8) return true;
  const double count = std::ldexp(1.0, 8 * static_cast<int>(byte_width(dtype)));
  if (is_signed_integer(dtype)) return -count / 2 <= value && value <= count / 2 - 1;
  // A negative integer may wrap around once.
  return (number.is_integral() ? 1 - count : 0) <= value && value <= count - 1;
}

DType result_of(DType common, Integers integers, DTypeTest takes) {
  return supported(integers == Integers::become_float ? float_result(common) : common, takes);
}

}  // namespace

Value checked_input(const Number& number, DType dtype) {
  check(fits(number, dtype), "value cannot be converted to type ", dtype, " without overflow: ", number);
  return input(number, dtype);
}

Value arithmetic(Primitive primitive, const Operand& a, const Operand& b, DType dtype) {
  if (!a.shape().empty() && !b.shape().empty()) return primitive(a.to(dtype), b.to(dtype));
  return primitive(wide_operand(a, dtype), wide_operand(b, dtype)).to(dtype);
}

Value Unary::operator()(const Value& x) const { return computed_as(result_of(x.dtype(), integers, takes), formula, x); }

Value Binary::operator()(const Operand& a, const Operand& b) const {
  return computed_as(result_of(result_type(a, b), integers, takes), formula, a, b);
}

Pointwise::Pointwise(std::string_view names, Unary op) : Lowering(names, op, Strides::elementwise) {}

Pointwise::Pointwise(std::string_view names, Binary op) : Lowering(names, op, Strides::elementwise) {}

}  // namespace systolic::ops
