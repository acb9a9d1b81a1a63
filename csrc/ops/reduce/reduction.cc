// Sums, products, means and truth tests.
#include "ops/reduce/reduction.h"

#include <cmath>

#include "ops/support/lowering.h"

namespace systolic::ops {

Dims reduced_axes(const Value& x, const std::optional<Dims>& dims) {
  if (!dims || dims->empty()) return all_axes(x);
  Dims axes;
  for (const int64_t dim : *dims) {
    const int64_t axis = wrap_axis(dim, x.rank());
    check(!axes.contains(axis), "dim ", axis, " appears multiple times in the list of dims");
    axes.push_back(axis);
  }
  return x.rank() == 0 ? Dims{} : axes;
}

Value count_nonzero(const Value& x, const Dims& axes, bool keep) {
  return sum(x.to(DType::pred).to(counting_type(x.numel())), axes, keep);
}

Value at_least_1d(const Value& x) { return x.rank() == 0 ? flatten(x) : x; }

int64_t length_along(const Value& x, int64_t dim) { return at_least_1d(x).size(dim); }

namespace {

Value sum_over(const Value& x, const std::optional<Dims>& dims, bool keep, std::optional<DType> dtype) {
  const DType result = total_type(x, dtype);
  const Dims axes = reduced_axes(x, dims);
  if (x.dtype() == DType::pred && is_integer(result)) return count_nonzero(x, axes, keep).to(result);
  return sum(widen(x.to(result)), axes, keep).to(result);
}
const Lowering sum_op{"sum.dim_IntList", sum_over};
const Lowering sum_all_op{"sum",
                          [](const Value& x, std::optional<DType> dtype) { return sum_over(x, {}, false, dtype); }};

Value nansum(const Value& x, const std::optional<Dims>& dims, bool keep, std::optional<DType> dtype) {
  return sum_over(is_inexact(x.dtype()) ? where(is_nan(x), 0, x) : x, dims, keep, dtype);
}
const Lowering nansum_op{"nansum", nansum};

Value mean_over(const Value& x, const std::optional<Dims>& dims, bool keep, std::optional<DType> dtype) {
  const DType result = dtype.value_or(x.dtype());
  check(is_inexact(result), "could not infer output dtype. ", dtype ? "Optional" : "Input",
        " dtype must be either a floating point or complex dtype. Got: ", result);
  const Dims axes = reduced_axes(x, dims);
  const auto count = static_cast<double>(product(pick(x.shape(), axes)));
  return (sum(x.to(compute_type(result)), axes, keep) / count).to(result);
}
const Lowering mean_op{"mean.dim", mean_over};
const Lowering mean_all_op{"mean",
                           [](const Value& x, std::optional<DType> dtype) { return mean_over(x, {}, false, dtype); }};

Value prod_over(const Value& x, const Dims& axes, bool keep, std::optional<DType> dtype) {
  const DType result = total_type(x, dtype);
  return prod(widen(x.to(result)), axes, keep).to(result);
}
const Lowering prod_op{"prod.dim_int", [](const Value& x, int64_t dim, bool keep, std::optional<DType> dtype) {
                         return prod_over(x, {dim}, keep, dtype);
                       }};
const Lowering prod_all_op{
    "prod", [](const Value& x, std::optional<DType> dtype) { return prod_over(x, all_axes(x), false, dtype); }};

// Unlike the other reductions, these take an empty list of dims to mean none, and keep uint8 as it is.
template <Combiner combiner>
Value truth_over(const Value& x, const std::optional<Dims>& dims, bool keep) {
  const Value truth = reduce(combiner, x.to(DType::pred), dims.value_or(all_axes(x)), keep);
  return x.dtype() == DType::u8 ? truth.to(DType::u8) : truth;
}
template <Combiner combiner>
Value truth_along(const Value& x, int64_t dim, bool keep) {
  return truth_over<combiner>(x, Dims{dim}, keep);
}
template <Combiner combiner>
Value truth_of(const Value& x) {
  return truth_over<combiner>(x, std::nullopt, false);
}
const Lowering any_op{"any", truth_of<Combiner::max>};
const Lowering any_dim_op{"any.dim", truth_along<Combiner::max>};
const Lowering any_dims_op{"any.dims", truth_over<Combiner::max>};
const Lowering all_op{"all", truth_of<Combiner::min>};
const Lowering all_dim_op{"all.dim", truth_along<Combiner::min>};
const Lowering all_dims_op{"all.dims", truth_over<Combiner::min>};

const Lowering count_nonzero_op{"count_nonzero.dim_IntList", [](const Value& x, const Dims& dims) {
                                  return count_nonzero(x, reduced_axes(x, dims)).to(DType::s64);
                                }};

Value hash_tensor(const Value& x, const Dims& dims, bool keep, int64_t mode) {
  check(mode == 0, "Unknown hash_tensor mode: ", mode);
  check_dtype(!is_complex(x.dtype()), x.dtype());
  const Value bits = bitcast(x.to(is_floating(x.dtype()) ? DType::f64 : DType::s64), DType::u64);
  const auto exclusive_or = [](const Values& a, const Values& b) { return Values{a[0] ^ b[0]}; };
  return reduce(exclusive_or, {bits}, {constant(0, DType::u64)}, reduced_axes(x, dims), keep)[0];
}
const Lowering hash_tensor_op{"hash_tensor", hash_tensor};

Number equal(const Value& a, const Value& b) {
  if (a.shape() != b.shape()) return false;
  return a.numel() == 0 || read_integer(amin(eq(a, b), all_axes(a)).to(DType::s32)) != 0;
}
const Lowering equal_op{"equal", equal};

Value trace_of(const Value& x) {
  check(x.rank() == 2, "expected a matrix, but got tensor with dim ", x.rank());
  return sum_over(where(eq(iota(x.shape(), 0), iota(x.shape(), 1)), x, 0), {}, false, {});
}
const Lowering trace_op{"trace", trace_of};

void assert_async(const Value& x, std::string_view message) {
  check(x.numel() == 1, "Boolean value of Tensor with ", x.numel() == 0 ? "no values" : "more than one value",
        " is ambiguous");
  require(x, ErrorKind::runtime, std::string(message.empty() ? "Assertion is failed" : message));
}
const Lowering assert_message_op{"_assert_async.msg", assert_async};
const Lowering assert_op{"_assert_async", [](const Value& x) {
                           assert_async(x, "Expected Tensor with single nonzero value, but got zero");
                         }};
const Lowering functional_assert_op{"_functional_assert_async.msg",
                                    [](const Value& x, std::string_view message, const Value& token) {
                                      assert_async(x, message);
                                      return token;
                                    }};

}  // namespace
}  // namespace systolic::ops
