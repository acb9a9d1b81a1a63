// Cholesky factors, and systems whose matrix is triangular.
#include "ops/linalg/matrices.h"

namespace systolic::ops {
namespace {

// LAPACK's info: the order of the first leading minor that is not positive definite, or 0. XLA only tells that there is
// one, so this eliminates column by column until it is found. When nothing has `failed`, the loop does not run.
Value first_indefinite_minor(const Value& a, const Value& failed) {
  const int64_t size = a.size(-1);
  const auto is_unexplained = [&](const Value& order) { return failed & eq(order, 0); };
  const Values end = while_loop(
      {a, zeros({DType::s32, failed.shape()}), constant(0, DType::s32)},
      [&](const Values& now) { return (now[2] < size) & amax(is_unexplained(now[1]), all_axes(failed)); },
      [&](const Values& now) {
        const Value& j = now[2];
        const Value column = where(row_numbers(a) >= j, dynamic_slice_axis(now[0], -1, j, 1), 0);
        const Value pivot = real(dynamic_slice_axis(column, -2, j, 1));
        // Rounding may differ from XLA's, so the last minor takes the blame if no other has.
        const Value is_culprit = ~reshape(pivot > 0, failed.shape()) | eq(j, size - 1);
        return Values{now[0] - column / pivot * adjoint(column),
                      where(is_unexplained(now[1]) & is_culprit, j + 1, now[1]), j + 1};
      });
  return end[1];
}

std::pair<Value, Value> cholesky_ex(const Value& input, bool upper, bool check_errors) {
  check_square_matrices(input);
  if (input.numel() == 0) return {input, zeros({DType::s32, batch_sizes(input)})};
  const Value a = upper ? adjoint(input) : input;
  const Value factor = lower_triangle(cholesky(a, true));
  const Value info = first_indefinite_minor(a, ~amin(real(main_diagonal(factor)) > 0, {-1}));
  if (check_errors) {
    raise_if_failed(info,
                    "The factorization could not be completed because the input is not positive-definite (the leading "
                    "minor of order ",
                    " is not positive-definite).");
  }
  return {upper ? adjoint(factor) : factor, info};
}
const Lowering cholesky_ex_op{"linalg_cholesky_ex", cholesky_ex};
const Lowering cholesky_op{"cholesky",
                           [](const Value& a, bool upper) { return column_major(cholesky_ex(a, upper, true).first); }};

InMemoryOrder cholesky_solve(const Value& b, const Value& factor, bool upper) {
  check_square_matrices(factor);
  check_matrices(b);
  const Value lower = upper ? adjoint(factor) : factor;
  return column_major(solve_triangular(lower, solve_triangular(lower, b, {}), {.op = Transposition::adjoint}));
}
const Lowering cholesky_solve_op{"cholesky_solve _cholesky_solve_helper", cholesky_solve};

InMemoryOrder cholesky_inverse(const Value& factor, bool upper) {
  check_square_matrices(factor);
  require(ne(main_diagonal(factor), 0), ErrorKind::linalg,
          "a diagonal element is zero, so the inversion could not be completed because the input matrix is singular");
  const int64_t size = factor.size(-1);
  const Value inverse =
      solve_triangular(upper ? adjoint(factor) : factor, identity_matrices({}, size, size, factor.dtype()), {});
  return column_major(precise_matmul(adjoint(inverse), inverse));
}
const Lowering cholesky_inverse_op{"cholesky_inverse", cholesky_inverse};

InMemoryOrder linalg_solve_triangular(const Value& a, const Value& b, bool upper, bool left, bool unit_diagonal) {
  check_square_matrices(a);
  check_matrices(b);
  return column_major(solve_triangular(a, b, {.left = left, .lower = !upper, .unit_diagonal = unit_diagonal}));
}
const Lowering solve_triangular_op{"linalg_solve_triangular", linalg_solve_triangular};

std::pair<Value, Value> legacy_triangular_solve(const Value& b, const Value& a, bool upper, bool transpose,
                                                bool unit_diagonal) {
  check_square_matrices(a);
  check_matrices(b);
  const Transposition op = transpose ? Transposition::transpose : Transposition::none;
  const Value x = solve_triangular(a, b, {.lower = !upper, .unit_diagonal = unit_diagonal, .op = op});
  return {x, with_batch(a, batch_sizes(x))};
}
const Lowering triangular_solve_op{"triangular_solve", legacy_triangular_solve};

}  // namespace
}  // namespace systolic::ops
