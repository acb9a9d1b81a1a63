#include "ops/linalg/matmul.h"

#include <numbers>

#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

Value plain_product(const Value& a, const Value& b, DType result) {
  const Dims batch = range(a.rank() - 2);
  return dot(a, b, {{a.rank() - 1}, {b.rank() - 2}, batch, batch}, matmul_precision(), result);
}

// How far to shift for each of four bytes, along `axis` of an array of `rank` axes.
Value byte_shifts(int64_t rank, int64_t axis) { return iota(Dims::filled(rank, 1).with(axis, 4), axis) * 8; }

// The product of int32 matrices whose bits are read as unsigned, to 64 bits. Each pair of bytes is multiplied apart, in
// runs so short that an int32 holds their sum.
Value unsigned_product(const Value& a, const Value& b) {
  constexpr int64_t kLongestRun = int64_t{1} << 15;
  const int64_t axis = a.rank() - 2;
  const int64_t depth = a.size(-1);
  const int64_t runs = ceil_div(depth, kLongestRun);
  const int64_t run = ceil_div(depth, runs);
  // [batch..., depth, size] becomes [batch..., runs, run, 4 bytes, size].
  const auto bytes_of = [&](const Value& x) {
    const Value split =
        reshape(pad_axis(x, 0, axis, 0, runs * run - depth), x.shape().first(axis) + Dims{runs, run, 1, x.size(-1)});
    return shift_right_logical(split, byte_shifts(2, 0)) & 0xff;
  };
  const Dims batch = range(axis + 1);
  // [batch..., runs, 4, m, 4, n]
  const Value parts =
      dot(bytes_of(swap_axes(a, -1, -2)), bytes_of(b), {{axis + 1}, {axis + 1}, batch, batch}, matmul_precision());
  const Value shifts = byte_shifts(4, 0) + byte_shifts(4, 2);
  return sum(shift_left(parts.to(DType::s64), shifts.to(DType::s64)), {axis, axis + 1, axis + 3});
}

// The TPU compiler refuses a 64-bit dot. Of the terms with a high half, only the low 32 bits reach the result.
Value product_from_halves(const Value& a, const Value& b) {
  const auto low = [](const Value& x) { return x.to(DType::s32); };
  const auto high = [](const Value& x) { return shift_right_logical(x, 32).to(DType::s32); };
  const Value crossed = plain_product(low(a), high(b), DType::s32) + plain_product(high(a), low(b), DType::s32);
  return unsigned_product(low(a), low(b)) + shift_left(crossed.to(DType::s64), 32);
}

void check_operands(const Value& a, const Value& b) {
  check(a.dtype() == b.dtype(), "expected both tensors to have the same dtype but got ", a.dtype(), " and ", b.dtype(),
        "; convert one of them with .to()");
  check_dtype(a.dtype() != DType::pred, a.dtype());
}

void check_ranks(const Value& a, int64_t a_rank, const Value& b, int64_t b_rank) {
  check(a.rank() == a_rank && b.rank() == b_rank, "expected a ", a_rank, "-D and a ", b_rank, "-D tensor but got ", a,
        " and ", b, "; torch.matmul takes any number of dimensions");
}

Value product_of_rank(int64_t rank, const Value& a, const Value& b) {
  check_ranks(a, rank, b, rank);
  return wide_matmul(a, b);
}

Value matrix_times_vector(const Value& matrix, const Value& vector) {
  check_ranks(matrix, 2, vector, 1);
  return squeeze(wide_matmul(matrix, unsqueeze(vector, 1)), 1);
}

Value scaled(const Value& x, const Number& factor) { return factor.equals(1) ? x : x * factor; }

// beta * addend + alpha * product, still wide. As in BLAS, a beta of 0 ignores the addend, NaN included.
Value accumulate(const Value& addend, const Value& product, const Number& beta, const Number& alpha) {
  check(addend.rank() <= product.rank() && broadcast_shapes(addend.shape(), product.shape()) == product.shape(),
        "the input's sizes ", addend.shape(), " do not broadcast to the product's sizes ", product.shape());
  if (beta.equals(0)) return scaled(product, alpha);
  return scaled(product, alpha) + scaled(addend.to(product.dtype()), beta);
}

// The overloads that take an out_dtype keep the float32 sums of narrow inputs.
DType checked_out_dtype(const Value& a, DType out_dtype) {
  check(out_dtype == a.dtype() || out_dtype == compute_type(a.dtype()), "out_dtype is ", out_dtype,
        " but must be the inputs' dtype, ", a.dtype(), ", or float32 if that is narrower");
  return out_dtype;
}

template <int64_t kRank>
Value multiply_into(const Value& a, const Value& b, DType out_dtype) {
  return product_of_rank(kRank, a, b).to(checked_out_dtype(a, out_dtype));
}
const Lowering mm_dtype_op{"mm.dtype", multiply_into<2>};
const Lowering bmm_dtype_op{"bmm.dtype", multiply_into<3>};
const Lowering mm_op{"mm", [](const Value& a, const Value& b) { return multiply_into<2>(a, b, a.dtype()); }};
const Lowering bmm_op{"bmm", [](const Value& a, const Value& b) { return multiply_into<3>(a, b, a.dtype()); }};

template <int64_t kRank>
Value add_product_into(const Value& addend, const Value& a, const Value& b, DType out_dtype, Number beta,
                       Number alpha) {
  if (addend.dtype() != out_dtype) check_operands(addend, a);
  return accumulate(addend, product_of_rank(kRank, a, b), beta, alpha).to(checked_out_dtype(a, out_dtype));
}
const Lowering addmm_dtype_op{"addmm.dtype", add_product_into<2>};
const Lowering baddbmm_dtype_op{"baddbmm.dtype", add_product_into<3>};

template <int64_t kRank>
Value add_product(const Value& addend, const Value& a, const Value& b, Number beta, Number alpha) {
  return add_product_into<kRank>(addend, a, b, a.dtype(), beta, alpha);
}
const Lowering addmm_op{"addmm", add_product<2>};
const Lowering baddbmm_op{"baddbmm", add_product<3>};

Value addmm_activation(const Value& addend, const Value& a, const Value& b, Number beta, Number alpha, bool use_gelu) {
  const Value x = widen(add_product<2>(addend, a, b, beta, alpha));
  check_dtype(use_gelu ? is_floating(x.dtype()) : !is_complex(x.dtype()), x.dtype());
  return (use_gelu ? x * 0.5 * (1 + erf(x * (1 / std::numbers::sqrt2))) : maximum(x, 0)).to(a.dtype());
}
const Lowering addmm_activation_op{"_addmm_activation", addmm_activation};

// Summing over the batch is one product whose depth runs through all of its matrices.
Value addbmm(const Value& addend, const Value& a, const Value& b, Number beta, Number alpha) {
  check_ranks(a, 3, b, 3);
  check_operands(addend, a);
  check(a.size(0) == b.size(0) && a.size(2) == b.size(1), "the sizes ", a.shape(), " and ", b.shape(),
        " cannot be multiplied");
  const int64_t depth = a.size(0) * a.size(2);
  const Value product = wide_matmul(reshape(swap_axes(a, 0, 1), {a.size(1), depth}), reshape(b, {depth, b.size(2)}));
  return accumulate(addend, product, beta, alpha).to(a.dtype());
}
const Lowering addbmm_op{"addbmm", addbmm};

Value mv(const Value& matrix, const Value& vector) { return matrix_times_vector(matrix, vector).to(matrix.dtype()); }
const Lowering mv_op{"mv", mv};

Value addmv(const Value& addend, const Value& matrix, const Value& vector, Number beta, Number alpha) {
  check_operands(addend, matrix);
  return accumulate(addend, matrix_times_vector(matrix, vector), beta, alpha).to(matrix.dtype());
}
const Lowering addmv_op{"addmv", addmv};

// One row would leave the matrix unit idle, and the vector unit loses no precision.
Value inner_product(const Value& a, const Value& b) {
  check_ranks(a, 1, b, 1);
  check_operands(a, b);
  check(a.numel() == b.numel(), "expected vectors of one length but got ", a.numel(), " and ", b.numel(), " elements");
  return sum(widen(a) * widen(b), {0}).to(a.dtype());
}
const Lowering dot_op{"dot", inner_product};
const Lowering vdot_op{"vdot", [](const Value& a, const Value& b) { return inner_product(conj(a), b); }};

Value cross(const Value& a, const Value& b, int64_t dim) {
  check_operands(a, b);
  check(a.rank() == b.rank() && a.size(dim) == 3 && b.size(dim) == 3, "dimension ", dim, " of ", a, " and ", b,
        " must have length 3, and both must have as many dimensions");
  const auto rolled = [&](const Value& x, int64_t by) {
    return widen(concatenate({slice_axis(x, dim, by, 3), slice_axis(x, dim, 0, by)}, dim));
  };
  return (rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)).to(a.dtype());
}
const Lowering cross_op{"linalg_cross", cross};

void check_factor(std::string_view name, const Number& factor, DType dtype) {
  check(factor.kind() != Number::Kind::boolean || dtype == DType::pred, "Boolean ", name,
        " only supported for Boolean results, not ", dtype);
  check(factor.is_integral() || is_inexact(dtype), "for ", dtype, " tensors, argument ", name,
        " must not be a floating point number, but is ", factor);
}

Value addr(const Value& addend, const Value& column, const Value& row, Number beta, Number alpha) {
  check_ranks(column, 1, row, 1);
  const DType dtype = promote_types(addend.dtype(), promote_types(column.dtype(), row.dtype()));
  check_factor("beta", beta, dtype);
  check_factor("alpha", alpha, dtype);
  return accumulate(addend, widen(unsqueeze(column, 1).to(dtype)) * widen(row.to(dtype)), beta, alpha).to(dtype);
}
const Lowering addr_op{"addr", addr};

}  // namespace

Value wide_matmul(const Value& a, const Value& b) {
  check_operands(a, b);
  check(a.rank() >= 2 && b.rank() == a.rank() && a.size(-1) == b.size(-2) &&
            a.shape().first(a.rank() - 2) == b.shape().first(b.rank() - 2),
        "the sizes ", a.shape(), " and ", b.shape(), " cannot be multiplied");
  const DType dtype = a.dtype();
  if (is_inexact(dtype) || a.numel() == 0) return plain_product(a, b, compute_type(dtype));
  if (byte_width(dtype) == 8) return product_from_halves(a.to(DType::s64), b.to(DType::s64)).to(dtype);
  // Wrapping around does not care about signs, and the matrix unit takes int8 as it is.
  const DType operand = byte_width(dtype) == 1 ? DType::s8 : DType::s32;
  return plain_product(a.to(operand), b.to(operand), DType::s32).to(dtype);
}

}  // namespace systolic::ops
