// Comparisons, and the logical and bitwise ops.
#include "ops/pointwise/pointwise.h"
#include "ops/reduce/search.h"
#include "ops/reduce/sort.h"
#include "ops/support/float_bits.h"

namespace systolic::ops {
namespace {

auto comparing(Comparison comparison) {
  return [comparison](const Operand& a, const Operand& b) {
    const DType dtype = result_type(a, b);
    return compare(comparison, a.to(dtype), b.to(dtype));
  };
}

const Pointwise comparison_ops[] = {
    {"eq.Tensor eq.Scalar", comparing(Comparison::eq)}, {"ne.Tensor ne.Scalar", comparing(Comparison::ne)},
    {"lt.Tensor lt.Scalar", comparing(Comparison::lt)}, {"le.Tensor le.Scalar", comparing(Comparison::le)},
    {"gt.Tensor gt.Scalar", comparing(Comparison::gt)}, {"ge.Tensor ge.Scalar", comparing(Comparison::ge)},
};

Value equals_infinity(const Value& x, double infinity) {
  check(!is_complex(x.dtype()), "does not support complex inputs.");
  return is_floating(x.dtype()) ? eq(x, infinity) : full(x.shape(), false, DType::pred);
}
Value is_positive_infinity(const Value& x) { return equals_infinity(x, kInfinity); }
Value is_negative_infinity(const Value& x) { return equals_infinity(x, -kInfinity); }
Value signbit(const Value& x) { return is_floating(x.dtype()) ? sign_bit(x) : x < 0; }

const Pointwise test_ops[] = {
    {"isnan", is_nan},
    {"isposinf", is_positive_infinity},
    {"isneginf", is_negative_infinity},
    {"signbit", signbit},
};

auto on_truth(Primitive primitive) {
  return [primitive](const Operand& a, const Operand& b) { return primitive(a.to(DType::pred), b.to(DType::pred)); };
}

Value logical_not(const Value& x) { return ~x.to(DType::pred); }

const Pointwise logical_ops[] = {
    {"logical_and", on_truth(bit_and)},
    {"logical_or", on_truth(bit_or)},
    {"logical_xor", on_truth(bit_xor)},
    {"logical_not", logical_not},
};

auto on_bits(Primitive primitive) {
  return [primitive](const Operand& a, const Operand& b) { return arithmetic(primitive, a, b, result_type(a, b)); };
}

// As on the CPU, a count that is negative or too large shifts every bit out.
Value shift_right(const Operand& x, const Operand& count) {
  return is_unsigned(x.value().dtype()) ? shift_right_logical(x, count) : shift_right_signed(x, count);
}

const Pointwise bitwise_ops[] = {
    {"bitwise_not", bit_not},
    {"bitwise_and.Tensor", on_bits(bit_and)},
    {"bitwise_or.Tensor", on_bits(bit_or)},
    {"bitwise_xor.Tensor", on_bits(bit_xor)},
    {"bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar", on_bits(shift_left)},
    {"bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar", on_bits(shift_right)},
};

Value is_among(const Value& elements, const Value& candidates) {
  // Comparing every pair takes time in proportion to their product.
  constexpr int64_t kFew = 64;
  if (std::min(elements.numel(), candidates.numel()) <= kFew)
    return amax(eq(unsqueeze(elements, -1), candidates), {-1});
  // A NaN equals nothing and would mislead the search. Its stand-in sorts after the candidates that it ties with.
  const Value sorted = sort_with_indices(candidates, 0).first;
  const Value places = insertion_points(where(is_nan(sorted), highest(sorted.dtype()), sorted), elements, Side::left);
  return eq(take(sorted, places, 0), elements);
}

Value isin(const Operand& elements, const Operand& candidates, Ignored /*assume_unique*/, bool invert) {
  const DType dtype = supported(result_type(elements, candidates), is_real_number);
  const Value found = is_among(elements.to(dtype), flatten(candidates.to(dtype)));
  return invert ? ~found : found;
}
const Lowering isin_op{"isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor", isin};

}  // namespace
}  // namespace systolic::ops
