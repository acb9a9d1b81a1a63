// Ops whose every result is one of their operands.
#include "ops/pointwise/foreach.h"

namespace systolic::ops {
namespace {

Value choose(const Value& condition, const Operand& a, const Operand& b) {
  check(condition.dtype() == DType::pred || condition.dtype() == DType::u8,
        "where expected condition to be a boolean tensor, but got a tensor with dtype ", condition.dtype());
  const DType dtype = result_type(a, b);
  return where(condition.to(DType::pred), a.to(dtype), b.to(dtype));
}
const Pointwise where_op{"where.self", choose};

Value masked_fill(const Value& x, const Value& mask, const Operand& value) {
  check(mask.dtype() == DType::pred, "masked_fill_ only supports boolean masks, but got mask with dtype ",
        mask.dtype());
  check(value.shape().empty(), "masked_fill_ only supports a 0-dimensional value tensor, but got tensor with ",
        value.shape().size(), " dimension(s).");
  if (!value.is_number() && is_complex(value.value().dtype()) && !is_complex(x.dtype()) && x.dtype() != DType::pred) {
    require(eq(imag(value.value()), 0), ErrorKind::runtime,
            text("a value with an imaginary part cannot be converted to type ", x.dtype()));
  }
  return where(mask, stored_as(value, x.dtype()), x);
}
const Lowering masked_fill_op{"masked_fill.Scalar masked_fill.Tensor", masked_fill};
const Lowering masked_fill_in_place_op{"masked_fill_.Scalar masked_fill_.Tensor",
                                       [](const Target& x, const Value& mask, const Operand& value) {
                                         x.assign_changes(masked_fill(x.value(), mask, value));
                                       }};

Value bound_as(const Operand& bound, DType dtype) { return bound.dtype() ? bound.to(dtype) : stored_as(bound, dtype); }

Value clamp_between(const Value& input, const std::optional<Operand>& low, const std::optional<Operand>& high) {
  check(low || high, "At least one of 'min' or 'max' must not be None");
  const Operand self = input;
  const DType dtype = result_type({self, low ? *low : self, high ? *high : self});
  check_implemented(!is_complex(dtype), "clamp is not supported for complex types");
  Value x = input.to(dtype);
  if (low) x = maximum(x, bound_as(*low, dtype));
  return high ? minimum(x, bound_as(*high, dtype)) : x;
}
Value clamp_min(const Value& x, const Operand& low) { return clamp_between(x, low, std::nullopt); }
Value clamp_max(const Value& x, const Operand& high) { return clamp_between(x, std::nullopt, high); }

Value larger(const Value& a, const Value& b) { return maximum(a, b); }
Value smaller(const Value& a, const Value& b) { return minimum(a, b); }
Value fmax(const Value& a, const Value& b) { return where((a > b) | is_nan(b), a, b); }
Value fmin(const Value& a, const Value& b) { return where((a < b) | is_nan(b), a, b); }

const Pointwise extremum_ops[] = {
    {"clamp clamp.Tensor", clamp_between},
    {"clamp_min clamp_min.Tensor", clamp_min},
    {"clamp_max clamp_max.Tensor", clamp_max},
    {"maximum", Binary{larger, not_complex}},
    {"minimum", Binary{smaller, not_complex}},
    {"fmax", Binary{fmax, not_complex}},
    {"fmin", Binary{fmin, not_complex}},
    {"_foreach_clamp_min.Scalar _foreach_maximum.Scalar", over_list<Number>(clamp_min)},
    {"_foreach_clamp_min.ScalarList _foreach_maximum.ScalarList", over_list<Numbers>(clamp_min)},
    {"_foreach_clamp_min.List _foreach_maximum.List", over_list<Values>(clamp_min)},
    {"_foreach_clamp_max.Scalar _foreach_minimum.Scalar", over_list<Number>(clamp_max)},
    {"_foreach_clamp_max.ScalarList _foreach_minimum.ScalarList", over_list<Numbers>(clamp_max)},
    {"_foreach_clamp_max.List _foreach_minimum.List", over_list<Values>(clamp_max)},
};

Value heaviside(const Value& x, const Value& at_zero) { return where(eq(x, 0), at_zero, (x > 0).to(x.dtype())); }
const Pointwise heaviside_op{"heaviside", Binary{heaviside, not_complex}};

Value nan_to_num(const Value& x, std::optional<Number> nan, std::optional<Number> posinf,
                 std::optional<Number> neginf) {
  if (is_exact(x.dtype())) return x;
  const double largest = largest_finite(x.dtype());
  const auto replaced = [&](const Value& part) {
    const Value bounded = where(eq(part, kInfinity), posinf ? Operand(*posinf) : largest,
                                where(eq(part, -kInfinity), neginf ? Operand(*neginf) : -largest, part));
    return where(is_nan(part), nan ? Operand(*nan) : 0, bounded);
  };
  return is_complex(x.dtype()) ? complex(replaced(real(x)), replaced(imag(x))) : replaced(x);
}
const Pointwise nan_to_num_op{"nan_to_num", nan_to_num};

}  // namespace
}  // namespace systolic::ops
