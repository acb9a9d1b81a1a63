#include "ops/random/draw.h"

#include <cmath>
#include <numbers>

#include "ops/support/float_bits.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

int width_of(DType dtype) { return 8 * static_cast<int>(byte_width(dtype)); }

}  // namespace

Value draw_bits(const Value& state, const Type& type) {
  return random_bits(state, {unsigned_type(byte_width(type.dtype)), type.shape});
}

Value unit_uniform(const Random& random, const Type& type) {
  const int digits = significant_bits(type.dtype);
  const Value bits = draw_bits(random.next_state(), type);
  return shift_right_logical(bits, width_of(type.dtype) - digits).to(type.dtype) * std::ldexp(1.0, -digits);
}

Value open_uniform(const Value& state, const Type& type) {
  const Value odd = (draw_bits(state, type) | 1).to(type.dtype);
  return minimum(odd * std::ldexp(1.0, -width_of(type.dtype)), 1 - epsilon(type.dtype) / 2);
}

// The inverse of the distribution function, on a grid in (-1, 1) that is symmetric about zero.
Value standard_normal(const Value& state, const Type& type) {
  const int digits = significant_bits(type.dtype);
  const Value bits = bitcast(draw_bits(state, type), signed_type(byte_width(type.dtype)));
  const Value odd = shift_right_signed(bits, width_of(type.dtype) - digits - 1) | 1;
  return std::numbers::sqrt2 * erf_inv(odd.to(type.dtype) * std::ldexp(1.0, -digits));
}

Value standard_exponential(const Value& state, const Type& type) { return -log1p(-open_uniform(state, type)); }

// 31 bits, so that the threshold for p = 1 fits.
Value coin_flips(const Random& random, const Dims& shape, double p) {
  const Value bits = random_bits(random.next_state(), {DType::u32, shape});
  return shift_right_logical(bits, 1) < Number(std::llround(std::ldexp(p, 31)));
}

}  // namespace systolic::ops
