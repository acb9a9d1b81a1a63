#include "ops/linalg/qr.h"

#include "ops/linalg/matrices.h"

namespace systolic::ops {
namespace {

// Q c or Q^H c. All the reflectors together are 1 - V T V^H, where T = (1 + tau striu(V^H V))^-1 tau, so this takes
// three dots and never forms Q. XLA's own product of reflectors does, which takes m * m memory for a tall matrix.
Value reflect(const Reflectors& reflectors, const Value& c, bool by_adjoint) {
  if (reflectors.taus.numel() == 0 || c.numel() == 0) return c;
  const Value v = unit_lower_triangle(slice_axis(reflectors.packed, -1, 0, reflectors.taus.size(-1)));
  const Value taus = unsqueeze(by_adjoint ? conj(reflectors.taus) : reflectors.taus, -1);
  const Value weights = solve_triangular(taus * precise_matmul(adjoint(v), v), taus * precise_matmul(adjoint(v), c),
                                         {.lower = by_adjoint, .unit_diagonal = true});
  return c - precise_matmul(v, weights);
}

Reflectors checked_reflectors(const Value& packed, const Value& taus) {
  check_matrices(packed);
  check_same_dtypes(packed, taus);
  check(taus.rank() == packed.rank() - 1 && taus.shape().first(taus.rank() - 1) == batch_sizes(packed) &&
            taus.size(-1) <= std::min(packed.size(-2), packed.size(-1)),
        "tau is ", taus, " but must have the batch sizes of ", packed, " and at most one entry for each reflector");
  return {packed, taus};
}

std::pair<InMemoryOrder, Value> geqrf(const Value& a) {
  check_matrices(a);
  const Reflectors reflectors = householder_qr(a);
  return {column_major(reflectors.packed), reflectors.taus};
}
const Lowering geqrf_op{"geqrf", geqrf};

InMemoryOrder householder_product(const Value& packed, const Value& taus) {
  const Reflectors reflectors = checked_reflectors(packed, taus);
  check(packed.size(-2) >= packed.size(-1), "expected at least as many rows as columns but got ", packed);
  return column_major(reflectors.q(packed.size(-1)));
}
const Lowering householder_product_op{"linalg_householder_product", householder_product};

InMemoryOrder ormqr(const Value& packed, const Value& taus, const Value& other, bool left, bool transpose) {
  const Reflectors reflectors = checked_reflectors(packed, taus);
  check_matrices(other);
  check_same_dtypes(packed, other);
  check(batch_sizes(other) == batch_sizes(packed) && other.size(left ? -2 : -1) == packed.size(-2), "the reflectors ",
        packed, " cannot multiply ", other, left ? " from the left" : " from the right");
  return column_major(left ? reflect(reflectors, other, transpose)
                           : adjoint(reflect(reflectors, adjoint(other), !transpose)));
}
const Lowering ormqr_op{"ormqr", ormqr};

std::pair<Value, Value> qr(const Value& a, std::string_view mode) {
  check_matrices(a);
  check(mode == "reduced" || mode == "complete" || mode == "r", "mode is '", mode,
        "' but must be 'reduced', 'complete' or 'r'");
  const Reflectors reflectors = householder_qr(a);
  const int64_t count = mode == "complete" ? a.size(-2) : std::min(a.size(-2), a.size(-1));
  return {mode == "r" ? zeros({a.dtype(), {0}}) : reflectors.q(count), reflectors.r(count)};
}
const Lowering qr_op{"linalg_qr", qr};

}  // namespace

Value Reflectors::q(int64_t count) const {
  return reflect(*this, identity_matrices(batch_sizes(packed), packed.size(-2), count, packed.dtype()), false);
}

Value Reflectors::r(int64_t count) const { return upper_triangle(slice_axis(packed, -2, 0, count)); }

Reflectors householder_qr(const Value& a) {
  const Type taus{a.dtype(), batch_sizes(a) + Dims{std::min(a.size(-2), a.size(-1))}};
  if (a.numel() == 0) return {a, zeros(taus)};
  const Value scale = safe_scale(a);
  const Values scaled = custom_call("Qr", {a / scale}, {a.type(), taus});
  return {where(row_numbers(a) <= column_numbers(a), scaled[0] * scale, scaled[0]), scaled[1]};
}

}  // namespace systolic::ops
