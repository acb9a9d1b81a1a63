#include "ops/reduce/vector_norm.h"

#include <cmath>

#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// The sum of |x| ** p.
Value power_sum(const Value& input, double p, const Dims& axes, bool keep) {
  const Value x = widen(input);
  if (p == 2) return sum(is_complex(x.dtype()) ? square(real(x)) + square(imag(x)) : square(x), axes, keep);
  return sum(p == 1 ? abs(x) : pow(abs(x), Number(p)), axes, keep);
}

}  // namespace

Value vector_norm(const Value& x, double p, const Dims& axes, bool keep) {
  const DType dtype = compute_type(real_type(x.dtype()));
  if (p == 0) return count_nonzero(x, axes, keep).to(dtype);
  const int64_t count = product(pick(x.shape(), axes));
  // The power of a lone element could overflow for nothing.
  if (count == 1 || (std::isinf(p) && count > 0)) {
    return reduce(p > 0 ? Combiner::max : Combiner::min, abs(widen(x)), axes, keep);
  }
  if (count == 0) return full_like(sum(x, axes, keep).to(dtype), p > 0 ? 0 : INFINITY);
  const Value total = power_sum(x, p, axes, keep);
  if (p == 1) return total;
  return p == 2 ? sqrt(total) : pow(total, Number(1 / p));
}

Value renormalized(const Value& x, double p, int64_t axis, double max_norm) {
  const Value norm = vector_norm(x, p, other_axes(x.rank(), {axis}), keep_dims);
  const Value limit = input(max_norm, norm.dtype());
  return (widen(x) * where(norm > limit, limit / (norm + 1e-7), 1)).to(x.dtype());
}

namespace {

Value as_norm_input(const Value& x, std::optional<DType> dtype) {
  const DType computed = dtype.value_or(x.dtype());
  check(is_inexact(computed), "Expected a floating point or complex tensor as input. Got ", computed);
  return x.to(is_complex(x.dtype()) ? complex_type(computed) : computed);
}

Value norm(const Value& input, std::optional<double> p, const std::optional<Dims>& dims, bool keep,
           std::optional<DType> dtype) {
  const Value x = as_norm_input(input, dtype);
  return vector_norm(x, p.value_or(2), reduced_axes(x, dims), keep).to(real_type(dtype.value_or(x.dtype())));
}
const Lowering norm_op{"linalg_vector_norm norm.ScalarOpt_dim_dtype", norm};
const Lowering norm_in_own_dtype_op{"norm.ScalarOpt_dim", [](const Value& x, std::optional<double> p, const Dims& dims,
                                                             bool keep) { return norm(x, p, dims, keep, {}); }};

Value powsum(const Value& input, double p, const std::optional<Dims>& dims, bool keep, std::optional<DType> dtype) {
  const Value x = as_norm_input(input, dtype);
  return power_sum(x, p, reduced_axes(x, dims), keep).to(real_type(x.dtype()));
}
const Lowering powsum_op{"linalg__powsum", powsum};

const Lowering renorm_op{"renorm", [](const Value& x, double p, int64_t dim, double max_norm) {
                           return renormalized(as_norm_input(x, {}), p, wrap_axis(dim, x.rank()), max_norm);
                         }};

}  // namespace
}  // namespace systolic::ops
