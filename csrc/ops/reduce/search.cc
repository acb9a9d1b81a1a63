// searchsorted and bucketize.
#include "ops/reduce/search.h"

#include <bit>

#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

Value goes_before(const Value& values, const Value& probe, Side side) {
  return side == Side::left ? probe >= values : probe > values;
}

// The bisection of [low, high) spelled out as a tree of selects, which needs no gather and no loop.
Value decision_tree(const Value& sorted, const Value& values, Side side, int64_t low, int64_t high) {
  if (low == high) return constant(low, DType::s32);
  const int64_t middle = low + (high - low) / 2;
  const Value probe = slice_axis(sorted, -1, middle, middle + 1);
  return where(goes_before(values, sorted.rank() == 1 ? reshape(probe, {}) : probe, side),
               decision_tree(sorted, values, side, low, middle), decision_tree(sorted, values, side, middle + 1, high));
}

}  // namespace

// A bisection of all the values at once. It probes what the CPU probes, and so agrees with it on NaNs too.
Value insertion_points(const Value& sorted, const Value& values, Side side) {
  constexpr int64_t kLargestTree = 32;
  const int64_t size = sorted.size(-1);
  const Value none = zeros({counting_type(size), values.shape()});
  if (values.numel() == 0 || size == 0) return none;
  if (size <= kLargestTree) return decision_tree(sorted, values, side, 0, size);
  const auto halve = [&](const Value&, const Values& bounds) {
    const Value& low = bounds[0];
    const Value& high = bounds[1];
    const Value middle = low + shift_right_logical(high - low, 1);
    const Value probe = sorted.rank() == 1 ? take(sorted, middle, 0) : take_along_axis(sorted, middle, -1);
    const Value goes_left = goes_before(values, probe, side) | eq(low, high);
    return Values{where(goes_left, low, middle + 1), where(goes_left, middle, high)};
  };
  return for_loop(std::bit_width(static_cast<uint64_t>(size)), {none, full_like(none, size)}, halve)[0];
}

namespace {

Value in_sorter_order(const Value& sequence, const Value& sorter) {
  check(sorter.shape() == sequence.shape(), "boundary and sorter must have the same size, but got boundary tensor ",
        sequence.shape(), " and got sorter tensor ", sorter.shape());
  check(sorter.dtype() == DType::s64, "sorter must be a tensor of long dtype but got dtype ", sorter.dtype());
  const int64_t size = sequence.size(-1);
  require((sorter >= 0) & (sorter < size), ErrorKind::runtime, "sorter index out of range");
  return take_along_axis(sequence, sorter.to(counting_type(size)), -1);
}

Value searchsorted(const Value& sequence, const Operand& values, bool out_int32, bool right,
                   std::optional<std::string_view> side, const std::optional<Value>& sorter) {
  if (side) {
    check(side == "left" || side == "right", "side can only be 'left' or 'right' but got ", *side);
    check(!right || side == "right", "side and right can't be set to opposites, got side of ", *side,
          " while right was True");
  }
  check(sequence.rank() > 0, "boundaries tensor should have positive dimension, but got 0 dimension");
  const Dims& sizes = values.shape();
  check(sequence.rank() == 1 || (!sizes.empty() && sizes.with(sizes.size() - 1, sequence.size(-1)) == sequence.shape()),
        "boundaries tensor should be 1 dimension or the first N-1 dimensions of boundaries tensor and input value "
        "tensor must match, but we got boundaries tensor ",
        sequence.shape(), " and input value tensor ", sizes);
  const DType dtype = result_type(sequence, values);
  check_dtype(dtype != DType::pred && !is_complex(dtype), dtype);
  const Value sorted = sorter ? in_sorter_order(sequence, *sorter) : sequence;
  return insertion_points(sorted.to(dtype), values.to(dtype), right || side == "right" ? Side::right : Side::left)
      .to(out_int32 ? DType::s32 : DType::s64);
}
const Lowering searchsorted_op{"searchsorted.Tensor searchsorted.Scalar", searchsorted};

Value bucketize(const Operand& values, const Value& boundaries, bool out_int32, bool right) {
  check(boundaries.rank() == 1, "boundaries tensor must be 1 dimension, but got dim(", boundaries.rank(), ")");
  return searchsorted(boundaries, values, out_int32, right, std::nullopt, std::nullopt);
}
const Lowering bucketize_op{"bucketize.Tensor bucketize.Scalar", bucketize};

}  // namespace
}  // namespace systolic::ops
