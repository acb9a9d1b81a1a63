// Ops whose result is laid out by a mask or by counts. Where its size depends on them, just that size is read.
#include "ops/index/mask.h"

#include "ops/reduce/reduction.h"
#include "ops/reduce/scan.h"
#include "ops/support/lowering.h"

namespace systolic::ops {

int64_t read_count(const Value& mask) {
  return mask.numel() == 0 ? 0 : read_integer(count_nonzero(mask, all_axes(mask)));
}

// The owner of a place is the number of groups that end at or before it.
Value owners(const Value& ends, int64_t total) {
  const DType dtype = counting_type(ends.numel());
  const Value endings = put(Combiner::add, zeros({dtype, {total}}), ends, full(ends.shape(), 1, dtype), 0);
  return cumulative(Combiner::add, endings, 0);
}

Value nonzero_positions(const Value& mask, int64_t count) {
  const Value ones = flatten(mask).to(DType::pred).to(counting_type(mask.numel()));
  return owners(cumulative(Combiner::add, ones, 0), count);
}

Values unravel(const Value& positions, const Dims& sizes) {
  const Dims strides = contiguous_strides(sizes);
  Values indices;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const Value steps = strides[axis] == 1 ? positions : positions / strides[axis];
    indices.push_back(axis == 0 ? steps : steps % std::max<int64_t>(sizes[axis], 1));
  }
  return indices;
}

namespace {

Value coordinates(const Value& positions, const Dims& sizes) {
  if (sizes.empty()) return zeros({DType::s64, {positions.numel(), 0}});
  return stack(unravel(positions, sizes), 1).to(DType::s64);
}

InMemoryOrder nonzero(const Value& x) { return {coordinates(nonzero_positions(x, read_count(x)), x.shape()), {1, 0}}; }
const Lowering nonzero_op{"nonzero", nonzero};

Value nonzero_static(const Value& x, int64_t size, const Number& fill) {
  check(size >= 0, "'size' must be an non-negative integer but is ", size);
  const Value positions = nonzero_positions(x, size);
  return where(unsqueeze(positions < x.numel(), 1), coordinates(positions, x.shape()), fill);
}
const Lowering nonzero_static_op{"nonzero_static", nonzero_static};

void check_mask(const Value& mask) {
  check(mask.dtype() == DType::pred, "expected BoolTensor for mask, but got mask with dtype ", mask.dtype());
}

Value masked_select(const Value& x, const Value& mask) {
  check_mask(mask);
  const Dims shape = broadcast_shapes(mask.shape(), x.shape());
  const Value whole = broadcast_to(mask, shape);
  return take(flatten(broadcast_to(x, shape)), nonzero_positions(whole, read_count(whole)), 0);
}
const Lowering masked_select_op{"masked_select", masked_select};

Value masked_scatter(const Value& x, const Value& mask, const Value& source) {
  check_mask(mask);
  check(x.dtype() == source.dtype(), "expected self and source to have same dtypes but got ", x.dtype(), " and ",
        source.dtype());
  const Dims shape = broadcast_shapes(x.shape(), mask.shape());
  const Value whole = broadcast_to(mask, shape);
  const Value taken = cumulative(Combiner::add, flatten(whole).to(counting_type(whole.numel())), 0);
  if (source.numel() < whole.numel()) {
    require(amax(taken, {0}) <= source.numel(), ErrorKind::runtime,
            text("Number of elements of source (", source.numel(), ") < number of ones in mask"));
  }
  return where(whole, reshape(take(flatten(source), taken - 1, 0), shape), x);
}
const Lowering masked_scatter_op{"masked_scatter", masked_scatter};

// ATen's own formula reads the number of ones, which the source's size makes needless.
Value masked_scatter_backward(const Value& grad, const Value& mask, const Dims& sizes) {
  const Dims shape = broadcast_shapes(grad.shape(), mask.shape());
  const Value positions = nonzero_positions(broadcast_to(mask, shape), product(sizes));
  const Value taken = take(flatten(broadcast_to(grad, shape)), positions, 0);
  return reshape(where(positions < product(shape), taken, 0), sizes);
}
const Lowering masked_scatter_backward_op{"masked_scatter_backward", masked_scatter_backward};

Value repeat_interleave(const Value& repeats, std::optional<int64_t> output_size) {
  check(repeats.rank() == 1, "repeat_interleave only accept 1D vector as repeat");
  check_dtype(repeats.dtype() == DType::s64 || repeats.dtype() == DType::s32, repeats.dtype());
  if (repeats.numel() == 0) return repeats;
  const Value least = amin(repeats, {0}).to(DType::s64);
  const Value total = sum(repeats.to(DType::s64), {0});
  if (output_size) {
    require(least >= 0, ErrorKind::runtime, "repeats can not be negative");
    require(eq(total, *output_size), ErrorKind::runtime,
            text("allocated size does not match required size: the repeats do not add up to ", *output_size));
  } else {
    const std::vector<int64_t> read = read_integers(stack({least, total}, 0));
    check(read[0] >= 0, "repeats can not be negative, but one is ", read[0]);
    output_size = read[1];
  }
  const Value ends = cumulative(Combiner::add, repeats.to(counting_type(*output_size)), 0);
  // Wrong repeats must not raise a second error, from the index_select that follows.
  return minimum(owners(ends, *output_size), repeats.numel() - 1).to(repeats.dtype());
}
const Lowering repeat_interleave_op{"repeat_interleave.Tensor", repeat_interleave};

}  // namespace
}  // namespace systolic::ops
