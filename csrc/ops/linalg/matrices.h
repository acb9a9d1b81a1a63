// What the linalg lowerings share. A matrix is the last two axes of a Value, and any others are a batch.
#pragma once

#include "ops/support/lowering.h"

namespace systolic::ops {

inline Dims batch_sizes(const Value& a) { return a.shape().first(a.rank() - 2); }
// The matrices of `a`, repeated to fill `batch`.
inline Value with_batch(const Value& a, const Dims& batch) { return broadcast_to(a, batch + a.shape().last(2)); }

// Each element's int32 row or column, with size 1 on the other axis.
inline Value row_numbers(const Value& a) { return iota({a.size(-2), 1}, 0); }
inline Value column_numbers(const Value& a) { return iota({1, a.size(-1)}, 1); }

Value identity_matrices(const Dims& batch, int64_t rows, int64_t columns, DType dtype);
Value main_diagonal(const Value& a);
inline Value lower_triangle(const Value& a) { return where(row_numbers(a) >= column_numbers(a), a, 0); }
inline Value upper_triangle(const Value& a) { return where(row_numbers(a) <= column_numbers(a), a, 0); }
// The strict lower triangle, under a diagonal of ones.
Value unit_lower_triangle(const Value& a);
inline Value adjoint(const Value& a) { return conj(swap_axes(a, -1, -2)); }
Value top_left(const Value& a, int64_t rows, int64_t columns);
Value squared_magnitude(const Value& x);

// Always at full precision: a factorisation is worthless after bfloat16 passes, whatever the user allows matmul.
Value precise_matmul(const Value& a, const Value& b);

// triangular_solve(), with batches that broadcast.
Value solve_triangular(const Value& a, const Value& b, const TriangularSystem& system);

// A real [batch..., 1, 1] to divide by, so that sums of squares neither overflow nor vanish. It is 1 where they won't.
Value safe_scale(const Value& a);

// LAPACK's layout, which the CPU's results have.
InMemoryOrder column_major(const Value& a);

// Raise unless `a` is a batch of (square) matrices of a dtype that LAPACK has.
void check_matrices(const Value& a);
void check_square_matrices(const Value& a);
void check_same_dtypes(const Value& a, const Value& b);

// Whether `b` stands for a batch of vectors in a x = b, by NumPy's rule.
bool is_vector_side(const Value& a, const Value& b);

// Raises LinAlgError if any of LAPACK's `info` codes is not 0, with the code between `before` and `after`. Callers
// catch this error to try again, say with more jitter, so it cannot wait for the next read.
void raise_if_failed(const Value& info, std::string_view before, std::string_view after);

}  // namespace systolic::ops
