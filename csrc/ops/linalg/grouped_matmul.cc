// The products of a mixture-of-experts layer: consecutive rows form groups, and each group has its own matrix.
//
// The groups' sizes are data, so a loop walks down the rows in tiles of one height, each with the matrix of one group.
// A group wastes less than one tile, an empty one nothing. No matrix is gathered, and nothing is read on the host.
#include <bit>

#include "base/features.h"
#include "ir/attributes.h"
#include "ops/linalg/matmul.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// A tile's rows that belong to one group and to no earlier tile.
struct Run {
  Value group;
  // Of the tile. The last is moved back to fit.
  Value start;
  // [height, 1]
  Value is_own;
  Value begins_group;

  Value of(const Value& x) const { return dynamic_slice_axis(x, 0, start, is_own.size(0)); }
};

// With no loop on the device. Each group is one run, which is as long as all the rows.
Values for_whole_groups(const Value& starts, const Value& ends, int64_t row_count, Values state,
                        const std::function<Values(const Run&, const Values&)>& body) {
  const Value rows = iota({row_count, 1}, 0);
  for (int64_t group = 0; group < ends.numel(); ++group) {
    const auto own = [&](const Value& bounds) { return slice_axis(bounds, 0, group, group + 1); };
    const Value is_own = (own(starts) <= rows) & (rows < own(ends));
    state = body({constant(group, DType::s32), constant(0, DType::s32), is_own, constant(true, DType::pred)}, state);
  }
  return state;
}

Values for_runs(const Value& ends, int64_t row_count, const Values& state,
                const std::function<Values(const Run&, const Values&)>& body) {
  const Value starts = pad_axis(ends, 0, 0, 1, -1);
  require((starts <= ends) & (ends <= row_count), ErrorKind::runtime,
          text("the groups' ends (offs, or the running sum of group_sizes) must not decrease and must lie between 0 "
               "and the number of rows, ",
               row_count));
  if (!recording_features().has(Feature::expert_loops)) return for_whole_groups(starts, ends, row_count, state, body);
  // Half of the average group, so that a quarter of the work is wasted.
  const auto half = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(row_count / (2 * ends.numel()))));
  const int64_t height = std::min(row_count, std::clamp<int64_t>(half, 8, 512));
  const Value last = minimum(amax(ends, {0}), row_count);
  Values placed = state;
  placed.push_back(constant(0, DType::s32));
  placed = while_loop(
      placed, [&](const Values& now) { return now.back() < last; },
      [&](const Values& now) {
        const Value& row = now.back();
        const Value stop = minimum(row + height, amin(where(ends > row, ends, row_count), {0}));
        const Value start = minimum(row, row_count - height);
        const Value rows = start + iota({height, 1}, 0);
        const Run run{sum((ends <= row).to(DType::s32), {0}), start, (row <= rows) & (rows < stop),
                      amax(eq(starts, row), {0})};
        Values next = body(run, Values(now.begin(), now.end() - 1));
        next.push_back(stop);
        return next;
      });
  placed.pop_back();
  return placed;
}

// One of a stack. A stack that was transposed is sliced first, since a loop would otherwise be given a copy of it all.
Value matrix_at(const Value& matrices, const Value& index) {
  if (matrices.op() == Op::transpose && matrices.as<attributes::Axes>().axes == Dims{0, 2, 1})
    return swap_axes(matrix_at(matrices.input(0), index), 0, 1);
  return squeeze(dynamic_slice_axis(matrices, 0, index, 1), 0);
}

// [rows, k] times [groups, k, n]. Rows after the last group give zeros.
Value multiply_rows_by_group(const Value& x, const Value& matrices, const Value& ends) {
  check(ends.numel() == matrices.size(0), "offs has ", ends.numel(), " entries but there are ", matrices.size(0),
        " matrices; pass the end of each matrix's group");
  check(x.size(1) == matrices.size(1), "the contracted dimensions have ", x.size(1), " and ", matrices.size(1),
        " elements but must match");
  const Value blank = zeros({x.dtype(), {x.size(0), matrices.size(2)}});
  if (x.numel() == 0 || matrices.numel() == 0) return blank;
  return for_runs(ends, x.size(0), {blank}, [&](const Run& run, const Values& done) {
    const Value product = matmul(run.of(x), matrix_at(matrices, run.group));
    return Values{dynamic_update_axis(done[0], where(run.is_own, product, run.of(done[0])), 0, run.start)};
  })[0];
}

// [m, rows] times [rows, n], summed within each group: the gradient of the matrices above.
Value contract_each_group(const Value& a, const Value& b, const Value& ends) {
  check(a.size(1) == b.size(0), "the sizes ", a.shape(), " and ", b.shape(), " cannot be multiplied");
  const Value blank = zeros({a.dtype(), {ends.numel(), a.size(0), b.size(1)}});
  if (blank.numel() == 0 || a.numel() == 0) return blank;
  const Value rows = swap_axes(a, 0, 1);
  const Value no_sum = zeros({compute_type(a.dtype()), blank.shape().from(1)});
  return for_runs(ends, b.size(0), {blank, no_sum}, [&](const Run& run, const Values& done) {
    const auto own = [&](const Value& x) { return where(run.is_own, run.of(x), 0); };
    const Value total = where(run.begins_group, 0, done[1]) + wide_matmul(swap_axes(own(rows), 0, 1), own(b));
    return Values{dynamic_update_axis(done[0], unsqueeze(total.to(a.dtype()), 0), 0, run.group), total};
  })[0];
}

Value grouped_mm(const Value& a, const Value& b, const std::optional<Value>& ends, const std::optional<Type>& bias,
                 std::optional<DType> out_dtype) {
  for (const Value& x : {a, b}) {
    check(x.rank() == 2 || x.rank() == 3, "expected a 2-D or 3-D tensor but got ", x);
    check(is_floating(x.dtype()) && x.dtype() == a.dtype(), "expected floating-point tensors of one dtype but got ",
          a.dtype(), " and ", b.dtype());
  }
  check(!bias, "a bias is not supported; add it to the result");
  check(out_dtype.value_or(a.dtype()) == a.dtype(), "out_dtype must be the inputs' dtype, ", a.dtype());
  check(ends.has_value() == (a.rank() == 2 || b.rank() == 2), "pass offs if and only if one of the tensors is 2-D");
  if (!ends) return matmul(a, b);
  check(ends->rank() == 1 && ends->dtype() == DType::s32, "offs must be a 1-D int32 tensor but is ", *ends);
  if (b.rank() == 3) return multiply_rows_by_group(a, b, *ends);
  if (a.rank() == 2) return contract_each_group(a, b, *ends);
  return swap_axes(multiply_rows_by_group(swap_axes(b, 0, 1), swap_axes(a, 1, 2), *ends), 0, 1);
}
const Lowering grouped_mm_op{"_grouped_mm", grouped_mm};

// The same, free of the dtypes and alignment that PyTorch's tracing demands of that op.
const Lowering ragged_dot_op{
    "ragged_dot(Tensor a, Tensor b, Tensor ends) -> Tensor",
    [](const Value& a, const Value& b, const Value& ends) { return grouped_mm(a, b, ends, {}, {}); }};

}  // namespace
}  // namespace systolic::ops
