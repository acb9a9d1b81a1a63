// Sums and products, of tensors and of lists of tensors.
#include <cmath>

#include "ops/pointwise/foreach.h"

namespace systolic::ops {
namespace {

Value scaled(const Value& x, const Number& factor) {
  return factor.equals(1) ? x : checked_input(factor, x.dtype()) * x;
}

Value apply_scaled(Primitive primitive, const Operand& a, const Operand& b, const Number& alpha) {
  const DType dtype = result_type(a, b);
  check(alpha.kind() != Number::Kind::boolean || dtype == DType::pred,
        "Boolean alpha only supported for Boolean results.");
  check(is_inexact(dtype) || alpha.is_integral(),
        "For integral input tensors, argument alpha must not be a floating point number.");
  check(is_complex(dtype) || alpha.kind() != Number::Kind::complex,
        "For non-complex input tensors, argument alpha must not be a complex number.");
  // Unlike a factor, a term is rounded to a narrow float first, as on the CPU. So x + c - c is x where that fits.
  const auto term = [&](const Operand& x) { return is_floating(dtype) && x.is_number() ? Operand(x.to(dtype)) : x; };
  if (alpha.equals(1)) return arithmetic(primitive, term(a), term(b), dtype);
  const Value x = wide_operand(a, dtype);
  const Value y = wide_operand(b, dtype);
  return primitive(x, contractible_mul(checked_input(alpha, y.dtype()), y)).to(dtype);
}

Value add_scaled(const Operand& a, const Operand& b, const Number& alpha) { return apply_scaled(add, a, b, alpha); }
Value plus(const Operand& a, const Operand& b) { return add_scaled(a, b, 1); }
const Pointwise add_op{"add.Tensor add.Scalar", add_scaled};

Value add_relu(const Operand& a, const Operand& b, const Number& alpha) { return maximum(add_scaled(a, b, alpha), 0); }
const Pointwise add_relu_op{"_add_relu.Tensor _add_relu.Scalar", add_relu};

bool is_bool(const Operand& x) {
  return x.dtype() ? x.dtype() == DType::pred : x.number().kind() == Number::Kind::boolean;
}

Value sub_scaled(const Operand& a, const Operand& b, const Number& alpha) {
  check(!is_bool(a) || !is_bool(b),
        "Subtraction, the `-` operator, with two bool tensors is not supported. Use the `^` or `logical_xor()` "
        "operator instead.");
  check(!is_bool(a) && !is_bool(b),
        "Subtraction, the `-` operator, with a bool tensor is not supported. If you are trying to invert a mask, use "
        "the `~` or `logical_not()` operator instead.");
  return apply_scaled(sub, a, b, alpha);
}
Value minus(const Operand& a, const Operand& b) { return sub_scaled(a, b, 1); }
const Pointwise sub_op{"sub.Tensor sub.Scalar", sub_scaled};

Value rsub(const Operand& a, const Operand& b, const Number& alpha) { return sub_scaled(b, a, alpha); }
const Pointwise rsub_op{"rsub.Tensor rsub.Scalar", rsub};

Value times(const Operand& a, const Operand& b) { return arithmetic(mul, a, b, result_type(a, b)); }
const Pointwise mul_op{"mul.Tensor mul.Scalar", times};

Value addcmul(const Operand& x, const Operand& a, const Operand& b, const Number& value) {
  const auto formula = [&](const Value& x, const Value& a, const Value& b) {
    return x + contractible_mul(scaled(a, value), b);
  };
  return computed_as(supported(result_type({x, a, b}), not_bool), formula, x, a, b);
}
const Pointwise addcmul_op{"addcmul", addcmul};

Value addcdiv(const Operand& x, const Operand& a, const Operand& b, const Number& value) {
  check(is_inexact(result_type(a, b)),
        "Integer division with addcdiv is no longer supported; convert tensor1 or tensor2 to a floating dtype");
  const auto formula = [&](const Value& x, const Value& a, const Value& b) { return x + scaled(a, value) / b; };
  return computed_as(result_type({x, a, b}), formula, x, a, b);
}
const Pointwise addcdiv_op{"addcdiv", addcdiv};

// Steps from the nearer end, so that weights of 0 and 1 give the ends exactly.
Value lerp(const Value& start, const Value& end, const Operand& weight) {
  const DType dtype = start.dtype();
  check(end.dtype() == dtype, "expected dtype ", dtype, " for `end` but got dtype ", end.dtype());
  check(weight.shape().empty() || weight.dtype() == dtype, "expected dtype ", dtype, " for `weight` but got dtype ",
        weight.dtype().value_or(dtype));
  const auto formula = [&](const Value& a, const Value& b) {
    if (weight.is_number() && weight.number().imag() == 0) {
      const double w = weight.number().real();
      return std::abs(w) < 0.5 ? a + contractible_mul(Number(w), b - a) : b + contractible_mul(Number(w - 1), b - a);
    }
    const Value w = wide_operand(weight, dtype);
    const Value near_start = abs(w) < 0.5;
    return where(near_start, a, b) + contractible_mul(where(near_start, w, w - 1), b - a);
  };
  return computed_as(supported(dtype, is_inexact), formula, start, end);
}
const Pointwise lerp_op{"lerp.Scalar lerp.Tensor", lerp};

Values foreach_add_tensor(const Values& xs, const Operand& other, const Number& alpha) {
  return map_items(add_scaled, xs, single(other), alpha);
}

const Pointwise foreach_ops[] = {
    {"_foreach_add.Scalar", over_list<Number>(plus)},
    {"_foreach_add.ScalarList", over_list<Numbers>(plus)},
    {"_foreach_add.List", over_list<Values, Number>(add_scaled)},
    {"_foreach_add.Tensor", foreach_add_tensor},
    {"_foreach_sub.Scalar", over_list<Number>(minus)},
    {"_foreach_sub.ScalarList", over_list<Numbers>(minus)},
    {"_foreach_sub.List", over_list<Values, Number>(sub_scaled)},
    {"_foreach_mul.Scalar", over_list<Number>(times)},
    {"_foreach_mul.ScalarList", over_list<Numbers>(times)},
    {"_foreach_mul.List", over_list<Values>(times)},
    {"_foreach_mul.Tensor", [](const Values& xs, const Operand& y) { return map_items(times, xs, single(y)); }},
    {"_foreach_addcmul.Scalar", over_list<Values, Values, Number>(addcmul)},
    {"_foreach_addcmul.ScalarList", over_list<Values, Values, Numbers>(addcmul)},
    {"_foreach_addcdiv.Scalar", over_list<Values, Values, Number>(addcdiv)},
    {"_foreach_addcdiv.ScalarList", over_list<Values, Values, Numbers>(addcdiv)},
    {"_foreach_lerp.Scalar", over_list<Values, Number>(lerp)},
    {"_foreach_lerp.ScalarList", over_list<Values, Numbers>(lerp)},
    {"_foreach_lerp.List", over_list<Values, Values>(lerp)},
};

}  // namespace
}  // namespace systolic::ops
