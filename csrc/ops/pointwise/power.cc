// Powers, and splitting a float into mantissa and exponent.
#include <cmath>

#include "ops/pointwise/foreach.h"
#include "ops/support/float_bits.h"
#include "ops/support/iteration.h"

namespace systolic::ops {
namespace {

// By squaring. XLA's own integer power reads only the low six bits of the exponent.
Value integer_power(const Value& base, const Value& exponent) {
  const auto goes_on = [](const Value&, const Values& now) { return ne(now[2], 0); };
  const auto step = [](const Value&, const Values& now) {
    return Values{where(ne(now[2] & 1, 0), now[0] * now[1], now[0]), square(now[1]), shift_right_logical(now[2], 1)};
  };
  const Value power = iterate_each({constant(1, base.dtype()), base, exponent}, goes_on, step)[0];
  return where((exponent < 0) & ne(abs(base), 1), 0, power);
}

Value any_power(const Value& base, const Value& exponent) {
  return is_integer(base.dtype()) ? integer_power(base, exponent) : pow(base, exponent);
}
constexpr Binary tensor_power{any_power, not_bool};
const Pointwise pow_op{"pow.Tensor_Tensor", tensor_power};

// A general power takes ten times as long as these, so they are worth a program each.
std::optional<Value> common_power(const Value& x, const Number& exponent) {
  if (exponent.equals(2)) return square(x);
  if (exponent.equals(3)) return square(x) * x;
  if (exponent.equals(4)) return square(square(x));
  if (exponent.equals(0.5)) return sqrt(x);
  if (exponent.equals(-0.5)) return rsqrt(x);
  if (exponent.equals(-1)) return 1 / x;
  if (exponent.equals(-2)) return 1 / square(x);
  return std::nullopt;
}

Value power_by_number(const Value& base, const Number& exponent) {
  const DType dtype = result_type(base, exponent);
  check(is_inexact(dtype) || exponent.real() >= 0, "Integers to negative integer powers are not allowed.");
  if (exponent.equals(0)) return full(base.shape(), 1, dtype);
  if (exponent.equals(1)) return base.to(dtype);
  const auto formula = [&](const Value& x) {
    const std::optional<Value> power = common_power(x, exponent);
    return power ? *power : any_power(x, checked_input(exponent, x.dtype()));
  };
  return computed_as(dtype, formula, base);
}
const Pointwise power_by_number_op{"pow.Tensor_Scalar", power_by_number};

Value power_of_number(const Number& base, const Value& exponent) {
  return base.equals(1) ? full(exponent.shape(), 1, result_type(base, exponent)) : tensor_power(base, exponent);
}
const Pointwise power_of_number_op{"pow.Scalar", power_of_number};

Values foreach_power_of_number(const Number& base, const Values& exponents) {
  return map_items([&](const Value& exponent) { return power_of_number(base, exponent); }, exponents);
}

const Pointwise foreach_power_ops[] = {
    {"_foreach_pow.List", over_list<Values>(tensor_power)},
    {"_foreach_pow.Scalar", over_list<Number>(power_by_number)},
    {"_foreach_pow.ScalarList", over_list<Numbers>(power_by_number)},
    {"_foreach_pow.ScalarAndTensor", foreach_power_of_number},
};

struct FloatLayout {
  explicit FloatLayout(DType dtype)
      : width(8 * byte_width(dtype)),
        mantissa_bits(significant_bits(dtype) - 1),
        bias(std::ilogb(largest_finite(dtype))) {}
  int64_t width;
  int64_t mantissa_bits;
  int64_t bias;
};

// In integers throughout, since XLA's arithmetic takes a subnormal number for zero.
std::pair<Value, Value> frexp(const Value& input) {
  check(is_floating(input.dtype()), "torch.frexp() only supports floating-point dtypes");
  const Value x = widen(input);
  const FloatLayout layout(x.dtype());
  const Value bits = float_bits(x);
  const Value magnitude = bits & highest(bits.dtype());
  const Value shift = maximum(leading_zeros(magnitude) - (layout.width - 1 - layout.mantissa_bits), 0);
  const Value normal = shift_left(magnitude, shift);
  const Value exponent = shift_right_logical(normal, layout.mantissa_bits) - shift - (layout.bias - 1);
  const Value fraction = normal & ((int64_t{1} << layout.mantissa_bits) - 1);
  const Value mantissa = bitcast((bits ^ magnitude) | fraction | (layout.bias - 1) << layout.mantissa_bits, x.dtype());
  const Value splits = is_finite(x) & ne(magnitude, 0);
  return {where(splits, mantissa, x).to(input.dtype()), where(splits, exponent, 0).to(DType::s32)};
}
const Pointwise frexp_op{"frexp.Tensor", frexp};

// In three factors, each of them finite, because the product can be in range where 2**exponent is not.
Value times_power_of_two(Value x, const Value& exponent) {
  const FloatLayout layout(x.dtype());
  const int64_t limit = layout.bias - 1;
  Value rest = exponent.to(promote_types(exponent.dtype(), signed_type(byte_width(x.dtype()))));
  for (int factor = 0; factor < 3; ++factor) {
    const Value step = clamp(rest, -limit, limit);
    const Value biased = (step + layout.bias).to(signed_type(byte_width(x.dtype())));
    x = x * bitcast(shift_left(biased, layout.mantissa_bits), x.dtype());
    rest = rest - step;
  }
  return x;
}

Value ldexp(const Value& x, const Value& exponent) {
  if (is_floating(x.dtype()) && is_exact(exponent.dtype())) return times_power_of_two(widen(x), exponent).to(x.dtype());
  const Value power = power_of_number(2.0, exponent);
  return arithmetic(mul, x, power, result_type(x, power));
}
const Pointwise ldexp_op{"ldexp.Tensor", ldexp};

}  // namespace
}  // namespace systolic::ops
