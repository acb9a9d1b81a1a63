// The p-norm distances between rows: cdist and pdist.
#include <cmath>

#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// [..., rows of a, rows of b, columns]. XLA fuses it into the reduction that follows.
Value differences(const Value& a, const Value& b, double p) {
  check(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-1),
        "expected matrices with the same number of columns but got ", a, " and ", b);
  check(is_floating(a.dtype()) && a.dtype() == b.dtype(), "only supports equal floating-point dtypes, but got ",
        a.dtype(), " and ", b.dtype());
  check(p >= 0, "only supports non-negative p values, but got ", p);
  return unsqueeze(widen(a), -2) - unsqueeze(widen(b), -3);
}

Value cdist(const Value& a, const Value& b, double p) {
  const Value d = abs(differences(a, b, p));
  if (p == 0) return sum(sign(d), {-1}).to(a.dtype());
  if (p == 1 || d.size(-1) == 0) return sum(d, {-1}).to(a.dtype());
  if (p == 2) return sqrt(sum(square(d), {-1})).to(a.dtype());
  return (std::isinf(p) ? amax(d, {-1}) : pow(sum(pow(d, p), {-1}), 1 / p)).to(a.dtype());
}
const Lowering cdist_op{"_cdist_forward", cdist};

// The derivative of a distance in each of its differences.
Value slopes(const Value& d, const Value& distance, double p) {
  if (p == 0) return zeros_like(d);
  if (p == 1) return sign(d);
  if (std::isinf(p)) return where(eq(abs(d).to(distance.dtype()), distance), sign(d), 0);
  const Value ratio = d / widen(distance);
  return where(eq(distance, 0) | eq(d, 0), 0, p == 2 ? ratio : sign(d) * pow(abs(ratio), p - 1));
}

// The gradient of `a`.
Value cdist_backward(const Value& grad, const Value& a, const Value& b, double p, const Value& distances) {
  return sum(unsqueeze(widen(grad), -1) * slopes(differences(a, b, p), unsqueeze(distances, -1), p), {-2})
      .to(a.dtype());
}
const Lowering cdist_backward_op{"_cdist_backward", cdist_backward};

// Where pdist keeps the distance between rows i and j: it lists the upper triangle row by row.
struct Triangle {
  explicit Triangle(const Value& x) {
    check(x.rank() == 2, "pdist only supports 2D tensors, got: ", x.rank(), "D");
    const int64_t n = x.size(0);
    const DType index = n < (1 << 15) ? DType::s32 : DType::s64;
    i = iota({n, n}, 0, index);
    j = iota({n, n}, 1, index);
    const Value row = minimum(i, j);
    position = row * (2 * n - 1 - row) / 2 + abs(j - i) - 1;
    count = n * (n - 1) / 2;
  }

  Value i;
  Value j;
  Value position;
  int64_t count;
};

Value pdist(const Value& x, double p) {
  const Triangle t(x);
  // A scatter drops what falls outside.
  return put(Combiner::replace, zeros({x.dtype(), {t.count}}), where(t.i < t.j, t.position, t.count), cdist(x, x, p),
             0);
}
const Lowering pdist_op{"_pdist_forward", pdist};

Value pdist_backward(const Value& grad, const Value& x, double p, const Value& distances) {
  const Triangle t(x);
  const auto square_form = [&](const Value& listed) { return where(eq(t.i, t.j), 0, take(listed, t.position, 0)); };
  return cdist_backward(square_form(grad), x, x, p, square_form(distances));
}
const Lowering pdist_backward_op{"_pdist_backward", pdist_backward};

}  // namespace
}  // namespace systolic::ops
