#include <cmath>

#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// The CPU refuses a number that the dtype cannot hold, except that unsigned types wrap a negative integer around.
void check_fits(const Number& number, DType dtype) {
  if (dtype == DType::pred) return;
  bool fits = is_complex(dtype) || number.imag() == 0;
  if (is_inexact(dtype)) {
    fits &= byte_width(dtype) < 4 || !std::isfinite(number.real()) || std::abs(number.real()) <= largest_finite(dtype);
  } else if (!number.is_integral() || byte_width(dtype) < 8) {
    const double limit = std::ldexp(1, static_cast<int>(8 * byte_width(dtype)) - (is_unsigned(dtype) ? 0 : 1));
    const double least = !is_unsigned(dtype) ? -limit : number.is_integral() ? 1 - limit : 0;
    fits &= least <= number.real() && number.real() < limit;
  }
  check(fits, "value ", number, " cannot be converted to type ", dtype, " without overflow");
}

Value fill(const Type& self, const Operand& value) {
  check(value.shape().empty(), "only supports a 0-dimension value tensor but got one of sizes ", value.shape());
  if (value.dtype()) return full(self.shape, value, self.dtype);
  const Number& number = value.number();
  check_fits(number, self.dtype);
  // Zeros and ones seed gradients and masks, and XLA simplifies what it can see. But one flag, such as generate()'s
  // "too long", is there to change.
  if (self.dtype == DType::pred && self.rank() <= 1) return full(self.shape, value, self.dtype);
  if (number.equals(1)) return full(self.shape, 1, self.dtype);
  return number.equals(0) && !std::signbit(number.real()) ? zeros(self) : full(self.shape, value, self.dtype);
}
const Lowering fill_op{"fill_.Scalar fill_.Tensor", fill};

const Lowering zero_op{"zero_", [](const Type& self) { return zeros(self); }};

}  // namespace
}  // namespace systolic::ops
