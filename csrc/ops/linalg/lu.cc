// LU with partial pivoting, and what stands on it: solve and inverse. Determinants are in torch/determinant.cc.
//
// XLA's LuDecomposition exists only on TPUs. Here a loop eliminates a narrow panel, and dots do the bulk of the work.
#include "ops/linalg/matrices.h"

namespace systolic::ops {
namespace {

constexpr int64_t kPanelWidth = 128;

struct Lu {
  // L below the diagonal and U from it on.
  Value factors;
  // [batch..., min(m, n)]: the row that each step swapped its own with, counted from 0.
  Value swaps;
  // [batch..., m]: the row of the input that each row of L U is.
  Value order;

  Value pivots() const { return swaps + 1; }
};

Value take_rows(const Value& a, const Value& order) {
  const int64_t axis = a.rank() - 2;
  const Value indices = unsqueeze(broadcast_to(order, batch_sizes(a) + Dims{order.size(-1)}), -1);
  return gather(a, indices, {{axis + 1}, {axis}, {axis}, range(axis), range(axis)},
                Dims::filled(axis + 1, 1) + Dims{a.size(-1)});
}

// Exchanges row j of each matrix with its row `other`, which is [batch..., 1, 1].
Value swap_rows(const Value& a, const Value& j, const Value& other) {
  const Value rows = row_numbers(a);
  const Value other_row = sum(where(eq(rows, other), a, 0), {-2}, keep_dims);
  return where(eq(rows, j), other_row, where(eq(rows, other), dynamic_slice_axis(a, -2, j, 1), a));
}

// The first largest element from row j down, measured as LAPACK does.
Value pivot_row(const Value& column, const Value& j) {
  const Value rows = row_numbers(column);
  const Value size = is_complex(column.dtype()) ? abs(real(column)) + abs(imag(column)) : abs(column);
  const Value score = where(rows < j, -1, where(is_nan(size), highest(size.dtype()), size));
  return amin(where(eq(score, amax(score, {-2}, keep_dims)), rows, column.size(-2)), {-2}, keep_dims);
}

Lu factor_panel(const Value& panel) {
  const int64_t steps = std::min(panel.size(-2), panel.size(-1));
  const Dims batch = batch_sizes(panel);
  const Value rows = row_numbers(panel);
  const Value columns = column_numbers(panel);
  const Values start{panel, zeros({DType::s32, batch + Dims{steps}}), with_batch(rows, batch)};
  const Values end = for_loop(steps, start, [&](const Value& j, const Values& now) {
    const Value chosen = pivot_row(dynamic_slice_axis(now[0], -1, j, 1), j);
    const Value a = swap_rows(now[0], j, chosen);
    const Value column = dynamic_slice_axis(a, -1, j, 1);
    const Value pivot = dynamic_slice_axis(column, -2, j, 1);
    const Value multipliers = column / where(eq(pivot, 0), 1, pivot);
    const Value eliminated = where(eq(columns, j), multipliers, a - multipliers * dynamic_slice_axis(a, -2, j, 1));
    return Values{where((rows > j) & (columns >= j), eliminated, a),
                  dynamic_update_axis(now[1], squeeze(chosen, -1), -1, j), swap_rows(now[2], j, chosen)};
  });
  return {end[0], end[1], squeeze(end[2], -1)};
}

// Factors the left columns, then what they leave of the right ones.
Lu factor(const Value& a) {
  const int64_t rows = a.size(-2);
  const int64_t columns = a.size(-1);
  const int64_t steps = std::min(rows, columns);
  if (a.numel() == 0) {
    return {a, zeros({DType::s32, batch_sizes(a) + Dims{steps}}), iota(batch_sizes(a) + Dims{rows}, a.rank() - 2)};
  }
  if (steps <= kPanelWidth) return factor_panel(a);

  const int64_t split = ceil_div(steps, 2 * kPanelWidth) * kPanelWidth;
  const auto top = [&](const Value& x) { return slice_axis(x, -2, 0, split); };
  const auto bottom = [&](const Value& x) { return slice_axis(x, -2, split, rows); };
  const Lu left = factor(slice_axis(a, -1, 0, split));
  const Value right = take_rows(slice_axis(a, -1, split, columns), left.order);
  const Value top_right = solve_triangular(top(left.factors), top(right), {.unit_diagonal = true});
  const Lu rest = factor(bottom(right) - precise_matmul(bottom(left.factors), top_right));
  const auto reordered = [&](const Value& x) { return concatenate({top(x), take_rows(bottom(x), rest.order)}, -2); };
  return {concatenate({reordered(left.factors), concatenate({top_right, rest.factors}, -2)}, -1),
          concatenate({left.swaps, rest.swaps + split}, -1), squeeze(reordered(unsqueeze(left.order, -1)), -1)};
}

Lu checked_factor(const Value& a, bool pivot = true) {
  check_matrices(a);
  check(pivot, "LU without pivoting is not implemented; pass pivot=True");
  return factor(a);
}

// LAPACK's info: the first zero on U's diagonal, counted from 1, or 0.
Value first_zero_pivot(const Lu& lu, bool check_errors) {
  const Value diagonal = main_diagonal(lu.factors);
  const int64_t none = diagonal.size(-1) + 1;
  const Value first = amin(where(eq(diagonal, 0), iota(diagonal.size(-1)) + 1, none), {-1});
  const Value info = where(first < none, first, 0);
  if (check_errors) raise_if_failed(info, "The diagonal element ", " is zero, so the input matrix is singular.");
  return info;
}

// From what a user holds, which may come from anywhere.
Lu from_pivots(const Value& factors, const Value& pivots) {
  check_matrices(factors);
  const int64_t rows = factors.size(-2);
  const Dims sizes = batch_sizes(factors) + Dims{std::min(rows, factors.size(-1))};
  check(pivots.type() == Type{DType::s32, sizes}, "expected pivots of ", Type{DType::s32, sizes}, " but got ", pivots,
        "; pass those that torch.linalg.lu_factor gave");
  require((pivots >= 1) & (pivots <= rows), ErrorKind::runtime, text("pivots must lie between 1 and ", rows));
  const Value swaps = pivots - 1;
  const Value start = with_batch(row_numbers(factors), batch_sizes(factors));
  const Values end = for_loop(swaps.numel() > 0 ? sizes.back() : 0, {start}, [&](const Value& j, const Values& now) {
    return Values{swap_rows(now[0], j, unsqueeze(dynamic_slice_axis(swaps, -1, j, 1), -1))};
  });
  return {factors, swaps, squeeze(end[0], -1)};
}

// Of a x = b, or of x a = b if not `left`; with the adjoint of a if asked.
Value solve(const Lu& lu, const Value& b, bool left, bool of_adjoint) {
  if (!left) return adjoint(solve(lu, adjoint(b), true, !of_adjoint));
  check_same_dtypes(lu.factors, b);
  check(b.size(-2) == lu.factors.size(-1), "the matrices ", lu.factors, " do not suit the right-hand sides ", b);
  const Value sides = with_batch(b, broadcast_shapes(batch_sizes(lu.factors), batch_sizes(b)));
  if (sides.numel() == 0) return sides;
  const Transposition op = of_adjoint ? Transposition::adjoint : Transposition::none;
  const auto undo_l = [&](const Value& x) {
    return solve_triangular(lu.factors, x, {.unit_diagonal = true, .op = op});
  };
  const auto undo_u = [&](const Value& x) { return solve_triangular(lu.factors, x, {.lower = false, .op = op}); };
  if (!of_adjoint) return undo_u(undo_l(take_rows(sides, lu.order)));
  const Value positions = sum(where(eq(unsqueeze(lu.order, -1), column_numbers(lu.factors)), row_numbers(b), 0), {-2});
  return take_rows(undo_l(undo_u(sides)), positions);
}

std::array<Value, 3> lu_factor_ex(const Value& a, bool pivot, bool check_errors) {
  const Lu lu = checked_factor(a, pivot);
  return {lu.factors, lu.pivots(), first_zero_pivot(lu, check_errors)};
}
const Lowering lu_factor_ex_op{"linalg_lu_factor_ex", lu_factor_ex};

Value permutation_matrix(const Lu& lu) {
  return eq(row_numbers(lu.factors), unsqueeze(lu.order, -2)).to(lu.factors.dtype());
}

std::pair<Value, Value> triangles(const Value& factors) {
  const int64_t steps = std::min(factors.size(-2), factors.size(-1));
  return {unit_lower_triangle(slice_axis(factors, -1, 0, steps)), upper_triangle(slice_axis(factors, -2, 0, steps))};
}

std::array<Value, 3> linalg_lu(const Value& a, bool pivot) {
  const Lu lu = checked_factor(a, pivot);
  const auto [lower, upper] = triangles(lu.factors);
  return {permutation_matrix(lu), lower, upper};
}
const Lowering lu_op{"linalg_lu", linalg_lu};

std::array<Value, 3> lu_unpack(const Value& factors, const Value& pivots, bool unpack_data, bool unpack_pivots) {
  check(factors.rank() >= 2, "expected a tensor with at least 2 dimensions but got ", factors);
  const Value nothing = zeros({factors.dtype(), {0}});
  const auto [lower, upper] = unpack_data ? triangles(factors) : std::pair{nothing, nothing};
  return {unpack_pivots ? permutation_matrix(from_pivots(factors, pivots)) : nothing, lower, upper};
}
const Lowering lu_unpack_op{"lu_unpack", lu_unpack};

Value lu_solve(const Value& factors, const Value& pivots, const Value& b, bool left, bool of_adjoint) {
  check_square_matrices(factors);
  check_matrices(b);
  return solve(from_pivots(factors, pivots), b, left, of_adjoint);
}
const Lowering lu_solve_op{"linalg_lu_solve", lu_solve};

std::array<Value, 4> solve_ex(const Value& a, const Value& b, bool left, bool check_errors) {
  check_square_matrices(a);
  const Lu lu = factor(a);
  const Value x =
      is_vector_side(a, b) ? squeeze(solve(lu, unsqueeze(b, -1), left, false), -1) : solve(lu, b, left, false);
  return {x, lu.factors, lu.pivots(), first_zero_pivot(lu, check_errors)};
}
const Lowering solve_ex_op{"_linalg_solve_ex", solve_ex};

std::pair<Value, Value> inv_ex(const Value& a, bool check_errors) {
  check_square_matrices(a);
  const Lu lu = factor(a);
  return {solve(lu, identity_matrices({}, a.size(-1), a.size(-1), a.dtype()), true, false),
          first_zero_pivot(lu, check_errors)};
}
const Lowering inv_ex_op{"linalg_inv_ex", inv_ex};

}  // namespace
}  // namespace systolic::ops
