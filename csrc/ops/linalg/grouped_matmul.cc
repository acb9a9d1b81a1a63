// The products of a mixture-of-experts layer: consecutive rows form groups, and each group has its own matrix.
//
// The groups' sizes are data, so the rows are dealt into tiles of one size that each belong to one group. With tiles as
// tall as the average group, there are fewer than twice as many tiles as groups. One batched dot over them therefore
// does at most twice the necessary work however uneven the groups are, and nothing is read on the host.
#include "ops/linalg/matmul.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

struct Tiles {
  // [tiles]: the group of each.
  Value groups;
  // [tiles, height]: the row in each place, or the number of rows where a tile is not full.
  Value rows;
};

Tiles deal_into_tiles(const Value& ends, int64_t row_count) {
  const int64_t group_count = ends.numel();
  const int64_t height = std::max<int64_t>(1, ceil_div(row_count, group_count));
  const int64_t tile_count = (row_count + group_count * (height - 1)) / height;
  const Value starts = pad_axis(ends, 0, 0, 1, -1);
  require((starts <= ends) & (ends <= row_count), ErrorKind::runtime,
          text("offs must not decrease and must lie between 0 and ", row_count));

  const Value tiles_in_group = (ends - starts + (height - 1)) / height;
  const Value tile_ends =
      reduce_window(Combiner::add, tiles_in_group, {.sizes = {group_count}, .pad_before = {group_count - 1}});
  const Value groups = minimum(sum((tile_ends <= iota({tile_count, 1}, 0)).to(DType::s32), {1}), group_count - 1);
  const auto of_each_tile = [&](const Value& x) { return unsqueeze(take(x, groups, 0), 1); };
  const Value places = reshape(iota(tile_count * height), {tile_count, height});
  const Value rows = places + of_each_tile(starts - (tile_ends - tiles_in_group) * height);
  return {groups, where(rows < of_each_tile(ends), rows, row_count)};
}

// [rows, k] times [groups, k, n]. Rows after the last group give zeros.
Value multiply_rows_by_group(const Value& x, const Value& matrices, const Value& ends) {
  check(ends.numel() == matrices.size(0), "offs has ", ends.numel(), " entries but there are ", matrices.size(0),
        " matrices; pass the end of each matrix's group");
  check(x.size(1) == matrices.size(1), "the contracted dimensions have ", x.size(1), " and ", matrices.size(1),
        " elements but must match");
  const Value blank = zeros({x.dtype(), {x.size(0), matrices.size(2)}});
  if (x.numel() == 0 || matrices.numel() == 0) return blank;
  const Tiles tiles = deal_into_tiles(ends, x.size(0));
  return put(Combiner::replace, blank, tiles.rows, matmul(take(x, tiles.rows, 0), take(matrices, tiles.groups, 0)), 0);
}

// [m, rows] times [rows, n], summed within each group: the gradient of the matrices above.
Value contract_each_group(const Value& a, const Value& b, const Value& ends) {
  check(a.size(1) == b.size(0), "the sizes ", a.shape(), " and ", b.shape(), " cannot be multiplied");
  const Value blank = zeros({compute_type(a.dtype()), {ends.numel(), a.size(0), b.size(1)}});
  if (blank.numel() == 0 || a.numel() == 0) return blank.to(a.dtype());
  const Tiles tiles = deal_into_tiles(ends, b.size(0));
  const auto tiled = [&](const Value& x) {
    return where(unsqueeze(tiles.rows < x.size(0), 2), take(x, tiles.rows, 0), 0);
  };
  const Value products = wide_matmul(swap_axes(tiled(swap_axes(a, 0, 1)), 1, 2), tiled(b));
  return put(Combiner::add, blank, tiles.groups, products, 0).to(a.dtype());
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

}  // namespace
}  // namespace systolic::ops
