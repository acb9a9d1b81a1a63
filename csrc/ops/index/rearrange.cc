// Ops that copy elements to places that the sizes alone decide.
#include "ops/pointwise/pointwise.h"
#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

Value cat(const Values& tensors, int64_t dim) {
  check_value(!tensors.empty(), "expected a non-empty list of Tensors");
  DType dtype = tensors[0].dtype();
  for (const Value& tensor : tensors) dtype = promote_types(dtype, tensor.dtype());
  Values parts;
  for (const Value& tensor : tensors) {
    // PyTorch lets an empty vector join tensors of any shape.
    if (tensor.shape() != Dims{0}) parts.push_back(tensor.to(dtype));
  }
  return parts.empty() ? zeros({dtype, {0}}) : concatenate(parts, dim);
}
const Lowering cat_op{"cat", cat};

Value narrow(const Value& x, int64_t dim, int64_t start, int64_t length) {
  check(x.rank() > 0, "narrow() cannot be applied to a 0-dim tensor.");
  const int64_t size = x.size(dim);
  check_index(-size <= start && start <= size, "start out of range (expected to be in range of [", -size, ", ", size,
              "], but got ", start, ")");
  if (start < 0) start += size;
  check(0 <= length && length <= size - start, "start (", start, ") + length (", length, ") exceeds dimension size (",
        size, ").");
  return slice_axis(x, dim, start, start + length);
}
const Lowering narrow_op{"narrow_copy.out", narrow};

Value flip(const Value& x, const Dims& dims) { return dims.empty() ? x : reverse(x, reduced_axes(x, dims)); }
const Lowering flip_op{"flip", flip, Strides::elementwise};

Value roll_axis(const Value& x, int64_t shift, int64_t dim) {
  const int64_t size = x.size(dim);
  const int64_t cut = (size - shift % size) % size;
  return concatenate({slice_axis(x, dim, cut, size), slice_axis(x, dim, 0, cut)}, dim);
}

Value roll(Value x, const Dims& shifts, const Dims& dims) {
  check(!shifts.empty(), "`shifts` required");
  check(shifts.size() == std::max<size_t>(dims.size(), 1), "shifts and dimensions must align. shifts: ", shifts.size(),
        ", dims:", dims.size());
  if (x.numel() == 0) return x;
  if (dims.empty()) return reshape(roll_axis(flatten(x), shifts[0], 0), x.shape());
  for (size_t i = 0; i < dims.size(); ++i) x = roll_axis(x, shifts[i], dims[i]);
  return x;
}
const Lowering roll_op{"roll", roll, Strides::like_image};

Value repeat(const Value& x, const Dims& repeats) {
  check(std::ssize(repeats) >= x.rank(),
        "Number of dimensions of repeat dims can not be smaller than number of dimensions of tensor");
  const Dims sizes = Dims::filled(repeats.size() - x.rank(), 1) + x.shape();
  Dims spread;
  Dims tiled;
  Dims result;
  for (size_t i = 0; i < sizes.size(); ++i) {
    check(repeats[i] >= 0, "Trying to create tensor with negative dimension: the repeats are ", repeats);
    spread.append(Dims{1, sizes[i]});
    tiled.append(Dims{repeats[i], sizes[i]});
    result.push_back(product({repeats[i], sizes[i]}));
  }
  return reshape(broadcast_to(reshape(x, spread), tiled), result);
}
const Lowering repeat_op{"repeat", repeat};

template <Comparison side>
Value triangle(const Value& x, int64_t diagonal) {
  check(x.rank() >= 2, "input tensor must have at least 2 dimensions");
  const Dims matrix = x.shape().last(2);
  const Number offset = std::clamp(diagonal, -matrix[0], matrix[1]);
  return where(compare(side, iota(matrix, 1) - iota(matrix, 0), offset), x, 0);
}
const Lowering tril_op{"tril", triangle<Comparison::le>};
const Lowering triu_op{"triu", triangle<Comparison::ge>};

Value constant_pad(const Value& x, const Dims& amounts, const Number& fill) {
  check(amounts.size() % 2 == 0, "Length of pad must be even but instead it equals ", amounts.size());
  check(std::ssize(amounts) <= 2 * x.rank(),
        "Length of pad should be no more than twice the number of dimensions of the input. Pad length is ",
        amounts.size(), " while the input has ", x.rank(), " dimensions.");
  Dims before = Dims::filled(x.rank(), 0);
  Dims after = before;
  for (int64_t i = 0; i < std::ssize(amounts); i += 2) {
    const int64_t axis = x.rank() - 1 - i / 2;
    before[axis] = amounts[i];
    after[axis] = amounts[i + 1];
    check(x.size(axis) + std::min<int64_t>(before[axis], 0) + std::min<int64_t>(after[axis], 0) >= 0, "The input size ",
          x.size(axis), ", plus negative padding ", before[axis], " and ", after[axis],
          " resulted in a negative output size, which is invalid. Check dimension ", axis, " of your input.");
  }
  // A pad that only crops ignores its value, even one that the dtype cannot hold.
  const bool only_crops = std::ranges::all_of(amounts, [](int64_t amount) { return amount <= 0; });
  // XLA folds a padding of constant zeros into a convolution that follows.
  const bool is_zero = only_crops || fill.identical(0) || fill.identical(0.0);
  return pad(x, is_zero ? constant(0, x.dtype()) : checked_input(fill, x.dtype()), before, after);
}
const Lowering constant_pad_op{"constant_pad_nd", constant_pad, Strides::like_image};

// Zeros of `size` elements along `axis`, with x from `start` on. A pad fuses with the sum of gradients that follows,
// but it fixes the start; so it serves the two ends, and a start between them, which may move, is an input.
Value among_zeros(const Value& x, int64_t axis, int64_t start, int64_t size) {
  const int64_t after = size - start - x.size(axis);
  if (start == 0 || after == 0) return pad_axis(x, 0, axis, start, after);
  return dynamic_update_axis(zeros({x.dtype(), x.shape().with(axis, size)}), x, axis,
                             input(start, counting_type(size)));
}

Value slice_backward(const Value& grad, const Dims& sizes, int64_t dim, int64_t start, int64_t end, int64_t step) {
  check_index(!sizes.empty(), "slice() cannot be applied to a 0-dim tensor.");
  check(step > 0, "slice step must be positive");
  const int64_t axis = wrap_axis(dim, std::ssize(sizes));
  const int64_t size = sizes[axis];
  const auto inside = [&](int64_t bound) { return std::clamp<int64_t>(bound < 0 ? bound + size : bound, 0, size); };
  step = std::min(step, size + 1);
  const int64_t count = ceil_div(std::max<int64_t>(inside(end) - inside(start), 0), step);
  const Value spread = pad_axis(broadcast_to(grad, sizes.with(axis, count)), 0, axis, 0, 0, step - 1);
  return among_zeros(spread, axis, inside(start), size);
}
const Lowering slice_backward_op{"slice_backward", slice_backward};

Value select_backward(const Value& grad, const Dims& sizes, int64_t dim, int64_t index) {
  check_index(!sizes.empty(), "select() cannot be applied to a 0-dim tensor.");
  const int64_t axis = wrap_axis(dim, std::ssize(sizes));
  const int64_t size = sizes[axis];
  check_index(-size <= index && index < size, "index ", index, " out of range for tensor of size ", sizes,
              " at dimension ", axis);
  const Value layer = unsqueeze(broadcast_to(grad, sizes.without(axis)), axis);
  return among_zeros(layer, axis, index < 0 ? index + size : index, size);
}
const Lowering select_backward_op{"select_backward", select_backward};

// The windows are cut into pieces of `step` elements. Those at one place in their windows tile the axis without
// overlapping, so each place costs one pad; past a few places a scatter makes the smaller program.
Value unfold_backward(const Value& grad, const Dims& sizes, int64_t dim, int64_t size, int64_t step) {
  constexpr int64_t kMostPads = 8;
  check_value(step > 0, "step is ", step, " but must be > 0");
  const int64_t axis = wrap_axis(dim, std::ssize(sizes));
  if (grad.numel() == 0) return zeros({grad.dtype(), sizes});
  if (sizes.empty()) return reshape(grad, {});
  const Value windows = move_axis(widen(grad), -1, axis + 1);
  const Dims grid = {windows.size(axis), size};
  Value total = zeros({windows.dtype(), sizes});
  if (ceil_div(size, step) > kMostPads) {
    return put(Combiner::add, total, iota(grid, 0) * step + iota(grid, 1), windows, axis).to(grad.dtype());
  }
  for (int64_t start = 0; start < size; start += step) {
    const Value pieces = slice_axis(windows, axis + 1, start, std::min(start + step, size));
    const Value tiles = pad_axis(pieces, 0, axis + 1, 0, step - pieces.size(axis + 1));
    const Value row = reshape(tiles, sizes.with(axis, grid[0] * step));
    total = total + pad_axis(row, 0, axis, start, sizes[axis] - start - row.size(axis));
  }
  return total.to(grad.dtype());
}
const Lowering unfold_backward_op{"unfold_backward", unfold_backward};

}  // namespace
}  // namespace systolic::ops
