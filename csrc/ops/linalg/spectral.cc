// Hermitian eigenvalues, singular values, and least squares through those.
#include <cctype>
#include <cmath>

#include "ops/linalg/matrices.h"
#include "ops/linalg/qr.h"

namespace systolic::ops {
namespace {

// Jacobi methods converge quadratically, and take about 10 sweeps at a thousand rows.
constexpr int64_t kMostSweeps = 60;

void require_finite(const Value& a) {
  require(is_finite(a), ErrorKind::linalg,
          "The algorithm failed to converge because the input matrix contained non-finite values.");
}

// XLA's rotations each round the same way, so its vectors drift by about one last place for each row of the matrix.
// One Newton-Schulz step takes that out.
Value orthonormalized(const Value& vectors) {
  const Value identity = identity_matrices(batch_sizes(vectors), vectors.size(-1), vectors.size(-1), vectors.dtype());
  return vectors + precise_matmul(vectors, identity - precise_matmul(adjoint(vectors), vectors)) * 0.5;
}

// XLA stops rotating at float32's precision whatever the dtype. What is left off the diagonal is so small that all the
// remaining rotations can be made at once, to second order. Eigenvalues that nearly coincide are left as they are.
Value refined_vectors(const Value& a, const Value& vectors, const Value& values) {
  constexpr double kLargestAngle = 1e-4;
  const Value nearly_diagonal = precise_matmul(adjoint(vectors), precise_matmul(a, vectors));
  const Value rest = (nearly_diagonal + adjoint(nearly_diagonal)) * 0.5;
  const Value gaps = unsqueeze(values, -2) - unsqueeze(values, -1);
  const Value angles = where(abs(rest) < abs(gaps) * kLargestAngle, rest / gaps, 0);
  return vectors + precise_matmul(vectors, angles + precise_matmul(angles, angles) * 0.5);
}

std::pair<Value, Value> eigh(const Value& a, std::string_view triangle, bool compute_vectors) {
  check_square_matrices(a);
  check(triangle == "L" || triangle == "U" || triangle == "l" || triangle == "u", "UPLO is '", triangle,
        "' but must be 'L' or 'U'");
  const Type values{real_type(a.dtype()), a.shape().first(a.rank() - 1)};
  const Value nothing = zeros({a.dtype(), {0}});
  if (a.numel() == 0) return {zeros(values), compute_vectors ? a : nothing};
  const Value lower = lower_triangle(triangle == "L" || triangle == "l" ? a : adjoint(a));
  const Value whole = where(eq(row_numbers(a), column_numbers(a)), real(lower), lower + adjoint(lower));
  const Value scale = safe_scale(whole);
  // Which triangle to read, whether to sort, the most sweeps, and how small the rest must be beside the diagonal.
  const std::string config = text("1,1,", kMostSweeps, byte_width(values.dtype) == 4 ? ",1e-7" : ",2e-16");
  const Values results = custom_call("Eigh", {whole / scale}, {a.type(), values}, config);
  Value vectors = orthonormalized(results[0]);
  if (values.dtype == DType::f64) vectors = refined_vectors(whole / scale, vectors, results[1]);
  return {results[1] * squeeze(scale, -1), compute_vectors ? vectors : nothing};
}
const Lowering eigh_op{"_linalg_eigh", eigh};

// The state of one-sided Jacobi. Each of `first` and `second` holds half of the columns of a matrix, as rows, and each
// row goes on with the same column of the rotations so far. A round makes every row orthogonal to the one opposite.
struct Pairs {
  Value first;
  Value second;
  // Whether any pair has had to be rotated.
  Value moved;
};

Pairs rotate(const Pairs& pairs, int64_t length) {
  const Value x = slice_axis(pairs.first, -1, 0, length);
  const Value y = slice_axis(pairs.second, -1, 0, length);
  const Value xx = sum(squared_magnitude(x), {-1}, keep_dims);
  const Value yy = sum(squared_magnitude(y), {-1}, keep_dims);
  const Value xy = sum(conj(x) * y, {-1}, keep_dims);
  const Value overlap = abs(xy);
  const double eps = epsilon(xx.dtype());
  // A column that is only rounding error beside the other would go on shrinking, and never become orthogonal.
  const Value is_needed = (overlap > sqrt(xx) * sqrt(yy) * (eps * std::sqrt(static_cast<double>(length)))) &
                          (minimum(xx, yy) > maximum(xx, yy) * (eps * eps * eps));
  const Value cotangent = (yy - xx) / (2 * overlap);
  const Value smaller_root = 1 / (abs(cotangent) + sqrt(1 + square(cotangent)));
  const Value tangent = where(is_needed, where(cotangent < 0, -smaller_root, smaller_root), 0);
  const Value secant = sqrt(1 + square(tangent));
  const Value sine = tangent / secant * where(is_needed, xy / overlap, 0);
  // 1 - cosine. A cosine that rounds to 1 would lengthen the columns a little with each of thousands of rotations.
  const Value versine = square(tangent) / (secant * (1 + secant));
  return {pairs.first - (versine * pairs.first + conj(sine) * pairs.second),
          pairs.second - (versine * pairs.second - sine * pairs.first),
          pairs.moved | amax(is_needed, all_axes(is_needed))};
}

// As in a round-robin tournament: one row stays and the others move round, so that all have met when they are back.
Pairs change_partners(const Pairs& pairs) {
  const int64_t count = pairs.first.size(-2);
  if (count == 1) return pairs;
  const auto rows = [](const Value& x, int64_t start, int64_t stop) { return slice_axis(x, -2, start, stop); };
  return {concatenate({rows(pairs.first, 0, 1), rows(pairs.second, 0, 1), rows(pairs.first, 1, count - 1)}, -2),
          concatenate({rows(pairs.second, 1, count), rows(pairs.first, count - 1, count)}, -2), pairs.moved};
}

// Rotates the rows of `rows` until their first `length` elements are orthogonal.
Value orthogonalize(const Value& rows, int64_t length) {
  const int64_t count = rows.size(-2);
  if (count == 1) return rows;
  const int64_t half = ceil_div(count, 2);
  const int64_t rounds = 2 * half - 1;
  const Value even = pad_axis(rows, 0, -2, 0, count % 2);
  const Values end = while_loop(
      {slice_axis(even, -2, 0, half), slice_axis(even, -2, half, 2 * half), constant(true, DType::pred),
       constant(0, DType::s32)},
      [&](const Values& now) { return (now[2] | ne(now[3] % rounds, 0)) & (now[3] < kMostSweeps * rounds); },
      [&](const Values& now) {
        const Pairs next = change_partners(rotate({now[0], now[1], now[2] & ne(now[3] % rounds, 0)}, length));
        return Values{next.first, next.second, next.moved, now[3] + 1};
      });
  return slice_axis(concatenate({end[0], end[1]}, -2), -2, 0, count);
}

struct Svd {
  Value u;
  Value s;
  Value v;
};

// For m >= n. Rotations V make the columns of A V orthogonal, and their lengths are the singular values. U comes from a
// QR of those columns, so it is orthonormal and complete even where some of them vanish.
Svd tall_svd(const Value& input, bool full_matrices, bool compute_vectors) {
  const int64_t m = input.size(-2);
  const int64_t n = input.size(-1);
  const Dims batch = batch_sizes(input);
  const int64_t u_columns = full_matrices ? m : n;
  const Value identity = identity_matrices(batch, n, n, input.dtype());
  if (input.numel() == 0) {
    return {identity_matrices(batch, m, u_columns, input.dtype()), zeros({real_type(input.dtype()), batch + Dims{n}}),
            identity};
  }
  require_finite(input);
  const Value scale = safe_scale(input);
  const Value a = input / scale;
  // R has the same singular values and V, and far shorter columns to rotate.
  const Value columns = swap_axes(m > 4 * n ? householder_qr(a).r(n) : a, -1, -2);
  const int64_t length = columns.size(-1);
  const Value rotated = orthogonalize(compute_vectors ? concatenate({columns, identity}, -1) : columns, length);
  const Value lengths = sqrt(sum(squared_magnitude(slice_axis(rotated, -1, 0, length)), {-1}));
  const Values sorted = sort({lengths, iota(lengths.shape(), lengths.rank() - 1)}, -1,
                             [](const Values& x, const Values& y) { return x[0] > y[0]; });
  const Value s = sorted[0] * squeeze(scale, -1);
  if (!compute_vectors) return {{}, s, {}};

  const Value permutation = eq(row_numbers(identity), unsqueeze(sorted[1], -2)).to(a.dtype());
  const Value v = precise_matmul(swap_axes(slice_axis(rotated, -1, length, length + n), -1, -2), permutation);
  const Reflectors reflectors = householder_qr(precise_matmul(a, v));
  const Value is_flipped = pad_axis(real(main_diagonal(reflectors.packed)) < 0, false, -1, 0, u_columns - n);
  const Value q = reflectors.q(u_columns);
  return {where(unsqueeze(is_flipped, -2), -q, q), s, v};
}

Svd svd(const Value& a, bool full_matrices, bool compute_vectors) {
  check_matrices(a);
  if (a.size(-2) >= a.size(-1)) return tall_svd(a, full_matrices, compute_vectors);
  const Svd of_adjoint = tall_svd(adjoint(a), full_matrices, compute_vectors);
  return {of_adjoint.v, of_adjoint.s, of_adjoint.u};
}

std::array<Value, 3> linalg_svd(const Value& a, bool full_matrices, bool compute_vectors,
                                std::optional<std::string_view> driver) {
  check(!driver, "driver= chooses among cuSOLVER's methods; leave it out");
  const auto [u, s, v] = svd(a, full_matrices, compute_vectors);
  const Value nothing = zeros({a.dtype(), {0}});
  return {compute_vectors ? u : nothing, s, compute_vectors ? adjoint(v) : nothing};
}
const Lowering svd_op{"_linalg_svd", linalg_svd};

// Every driver gives the solution of least norm. As on the CPU, the choice decides which other results are filled in.
std::tuple<InMemoryOrder, Value, Value, Value> lstsq(const Value& a, const Value& b, std::optional<double> rcond,
                                                     std::optional<std::string_view> chosen) {
  std::string driver(chosen.value_or("gelsy"));
  for (char& letter : driver) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const bool gives_singular_values = driver == "gelsd" || driver == "gelss";
  check(gives_singular_values || driver == "gels" || driver == "gelsy", "driver is '", driver,
        "' but must be 'gels', 'gelsy', 'gelsd' or 'gelss'");
  check_matrices(a);
  check_same_dtypes(a, b);
  check(b.rank() >= 1 && (b.rank() == a.rank() || b.rank() == a.rank() - 1),
        "the right-hand sides must have as many dimensions as ", a, " or one fewer, but are ", b);
  const bool is_vector = is_vector_side(a, b);
  const Value sides = is_vector ? unsqueeze(b, -1) : b;
  const int64_t m = a.size(-2);
  const int64_t n = a.size(-1);
  check(sides.size(-2) == m, "the matrices ", a, " do not suit the right-hand sides ", b);

  const auto [u, s, v] = svd(a, false, true);
  const double eps = epsilon(s.dtype());
  const double cutoff = rcond.value_or(eps * static_cast<double>(std::max(m, n)));
  // gels assumes full rank, and LAPACK reads a negative rcond as the machine's precision.
  const Value counts = s > amax(s, {-1}, keep_dims) * Number(driver == "gels" ? 0 : cutoff < 0 ? eps : cutoff);
  const Value x = precise_matmul(v, unsqueeze(where(counts, 1 / s, 0), -1) * precise_matmul(adjoint(u), sides));
  const Dims batch = batch_sizes(x);
  const Value rank = broadcast_to(sum(counts.to(DType::s32), {-1}), batch);

  const bool gives_residuals =
      m > n && (driver == "gels" || (gives_singular_values && read_integer(amin(rank, all_axes(rank))) >= n));
  const Value nothing = zeros({s.dtype(), {0}});
  return {is_vector ? InMemoryOrder{squeeze(x, -1), {}} : column_major(x),
          gives_residuals ? sum(squared_magnitude(precise_matmul(a, x) - sides), {-2}) : nothing,
          (driver == "gels" ? nothing : rank).to(DType::s64),
          gives_singular_values ? broadcast_to(s, batch + Dims{s.size(-1)}) : nothing};
}
const Lowering lstsq_op{"linalg_lstsq", lstsq};

}  // namespace
}  // namespace systolic::ops
