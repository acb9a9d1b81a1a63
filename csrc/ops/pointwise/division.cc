// Quotients, remainders and common divisors.
#include "ops/pointwise/foreach.h"
#include "ops/support/float_bits.h"
#include "ops/support/iteration.h"

namespace systolic::ops {
namespace {

Value true_divide(const Operand& a, const Operand& b) { return arithmetic(div, a, b, float_result(result_type(a, b))); }
const Pointwise div_op{"div.Tensor div.Scalar", true_divide};

const Pointwise foreach_div_ops[] = {
    {"_foreach_div.Scalar", over_list<Number>(true_divide)},
    {"_foreach_div.ScalarList", over_list<Numbers>(true_divide)},
    {"_foreach_div.List", over_list<Values>(true_divide)},
    {"_foreach_div.Tensor", [](const Values& xs, const Operand& y) { return map_items(true_divide, xs, single(y)); }},
};

// XLA gives a quotient for an integer divisor of zero, where the CPU raises.
Value divide(Value (*formula)(const Value&, const Value&), const Operand& a, const Operand& b) {
  const DType dtype = supported(result_type(a, b), is_real_number);
  if (is_integer(dtype) && product(a.shape()) > 0) {
    if (b.is_number()) {
      check(!b.number().equals(0), "ZeroDivisionError");
    } else {
      require(ne(b.to(dtype), 0), ErrorKind::runtime, "ZeroDivisionError");
    }
  }
  return computed_as(dtype, formula, a, b);
}

// Whether truncating, which left this remainder, gave a quotient above the floor.
Value rounded_up(const Value& remainder, const Value& divisor) {
  return ne(remainder, 0) & ne(remainder < 0, divisor < 0);
}

Value truncated_quotient(const Value& a, const Value& b) {
  return is_integer(a.dtype()) ? a / b : round_to_zero(a / b);
}

// As Python's a // b. For floats, floor(a / b) would be one too large where the quotient rounds up to a whole number.
Value floored_quotient(const Value& a, const Value& b) {
  const Value remainder = a % b;
  const Value excess = rounded_up(remainder, b).to(a.dtype());
  if (is_integer(a.dtype())) return a / b - excess;
  const Value whole = round_even((a - remainder) / b - excess);
  return where(eq(b, 0), a / b, copy_sign(whole, a / b));
}

Value floored_remainder(const Value& a, const Value& b) {
  const Value remainder = a % b;
  return where(rounded_up(remainder, b), remainder + b, remainder);
}

Value floor_divide(const Operand& a, const Operand& b) { return divide(floored_quotient, a, b); }
const Pointwise floor_divide_op{"floor_divide", floor_divide};

Value div_rounded(const Operand& a, const Operand& b, std::optional<std::string_view> mode) {
  if (!mode) return true_divide(a, b);
  check(mode == "trunc" || mode == "floor",
        "div expected rounding_mode to be one of None, 'trunc', or 'floor' but found '", *mode, "'");
  return divide(mode == "trunc" ? truncated_quotient : floored_quotient, a, b);
}
const Pointwise div_rounded_op{"div.Tensor_mode", div_rounded};

Value remainder(const Operand& a, const Operand& b) { return divide(floored_remainder, a, b); }
const Pointwise remainder_op{"remainder.Tensor remainder.Scalar_Tensor", remainder};

Value fmod(const Operand& a, const Operand& b) {
  return divide([](const Value& a, const Value& b) { return a % b; }, a, b);
}
const Pointwise fmod_op{"fmod.Tensor", fmod};

// Euclid's algorithm.
Value gcd(const Value& a, const Value& b) {
  const auto goes_on = [](const Value&, const Values& pair) { return ne(pair[0], 0); };
  const auto step = [](const Value&, const Values& pair) { return Values{pair[1] % pair[0], pair[0]}; };
  return iterate_each({abs(a), abs(b)}, goes_on, step)[1];
}
const Pointwise gcd_op{"gcd", Binary{gcd, is_integer}};

Value lcm(const Value& a, const Value& b) {
  const Value divisor = gcd(a, b);
  return where(eq(divisor, 0), 0, abs(a / divisor * b));
}
const Pointwise lcm_op{"lcm", Binary{lcm, is_integer}};

}  // namespace
}  // namespace systolic::ops
