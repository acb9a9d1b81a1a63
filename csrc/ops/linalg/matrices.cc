#include "ops/linalg/matrices.h"

namespace systolic::ops {

Value identity_matrices(const Dims& batch, int64_t rows, int64_t columns, DType dtype) {
  return with_batch(eq(iota({rows, 1}, 0), iota({1, columns}, 1)).to(dtype), batch);
}

Value main_diagonal(const Value& a) {
  const int64_t size = std::min(a.size(-2), a.size(-1));
  const Value square = top_left(a, size, size);
  return sum(where(eq(row_numbers(square), column_numbers(square)), square, 0), {-1});
}

Value unit_lower_triangle(const Value& a) {
  return where(row_numbers(a) > column_numbers(a), a, identity_matrices({}, a.size(-2), a.size(-1), a.dtype()));
}

Value top_left(const Value& a, int64_t rows, int64_t columns) {
  return slice(a, Dims::filled(a.rank(), 0), batch_sizes(a) + Dims{rows, columns});
}

Value squared_magnitude(const Value& x) {
  return is_complex(x.dtype()) ? square(real(x)) + square(imag(x)) : square(x);
}

Value precise_matmul(const Value& a, const Value& b) {
  const Dims batch = broadcast_shapes(batch_sizes(a), batch_sizes(b));
  const int64_t count = std::ssize(batch);
  return dot(with_batch(a, batch), with_batch(b, batch), {{count + 1}, {count}, range(count), range(count)},
             Precision::highest);
}

Value solve_triangular(const Value& a, const Value& b, const TriangularSystem& system) {
  const Dims batch = broadcast_shapes(batch_sizes(a), batch_sizes(b));
  return triangular_solve(with_batch(a, batch), with_batch(b, batch), system);
}

Value safe_scale(const Value& a) {
  const Value largest = amax(abs(a), {-2, -1}, keep_dims);
  return where(((largest > 0) & (largest < 1e-3)) | ((largest > 1e6) & is_finite(largest)), largest, 1);
}

InMemoryOrder column_major(const Value& a) { return {a, range(a.rank() - 2) + Dims{a.rank() - 1, a.rank() - 2}}; }

void check_matrices(const Value& a) {
  check(a.rank() >= 2, "expected a tensor with at least 2 dimensions but got ", a);
  check_dtype(is_inexact(a.dtype()) && !is_narrow_float(a.dtype()), a.dtype());
}

void check_square_matrices(const Value& a) {
  check_matrices(a);
  check(a.size(-1) == a.size(-2), "expected a batch of square matrices but got ", a);
}

void check_same_dtypes(const Value& a, const Value& b) {
  check(a.dtype() == b.dtype(), "expected tensors of one dtype but got ", a.dtype(), " and ", b.dtype(),
        "; convert one of them with .to()");
}

bool is_vector_side(const Value& a, const Value& b) {
  return b.rank() == 1 || b.shape() == a.shape().first(a.rank() - 1);
}

void raise_if_failed(const Value& info, std::string_view before, std::string_view after) {
  const std::vector<int64_t> codes = read_integers(info);
  for (size_t i = 0; i < codes.size(); ++i) {
    if (codes[i] == 0) continue;
    fail(ErrorKind::linalg, info.rank() > 0 ? text("(Batch element ", i, "): ") : "", before, codes[i], after);
  }
}

}  // namespace systolic::ops
