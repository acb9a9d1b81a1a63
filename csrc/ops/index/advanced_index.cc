// x[a, :, b] and x[a, :, b] = values, where a and b are tensors of integers or masks.
#include "ops/index/mask.h"
#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

using Subscripts = std::vector<std::optional<Value>>;

bool is_mask(const Value& index) { return index.dtype() == DType::pred || index.dtype() == DType::u8; }

// One tensor between the brackets, and the first axis of x that it addresses. A mask addresses as many as it has.
struct Subscript {
  Value index;
  int64_t axis;
};

std::vector<Subscript> placed(const Value& x, const Subscripts& subscripts) {
  std::vector<Subscript> tensors;
  int64_t axis = 0;
  for (const std::optional<Value>& index : subscripts) {
    const bool masks = index && is_mask(*index);
    const int64_t next = axis + (masks ? index->rank() : 1);
    check_index(std::max(next, axis + 1) <= x.rank(), "too many indices for tensor of dimension ", x.rank());
    if (masks) {
      check_index(index->shape() == pick(x.shape(), range(axis, next)), "The shape of the mask ", index->shape(),
                  " does not match the shape of the indexed tensor ", x.shape(), " at index ", axis);
    } else if (index) {
      check_index(index->dtype() == DType::s64 || index->dtype() == DType::s32,
                  "tensors used as indices must be long, int, byte or bool tensors, not ", index->dtype());
    }
    if (index && next > axis) tensors.push_back({*index, axis});
    axis = next;
  }
  return tensors;
}

// The elements that some subscripts select.
class Selection {
 public:
  // `mask_count` spares a read: it is how many elements the only mask among the subscripts selects.
  Selection(const Value& x, const std::vector<Subscript>& subscripts, std::optional<int64_t> mask_count = {}) : x_(x) {
    check_index(!subscripts.empty(), "at least one index must be a tensor");
    for (const auto& [index, axis] : subscripts) {
      if (is_mask(index)) {
        const Value positions = nonzero_positions(index, mask_count ? *mask_count : read_count(index));
        int64_t next = axis;
        for (const Value& indices : unravel(positions, index.shape())) add(indices, next++);
      } else {
        add(index, axis);
      }
    }
    const Dims kept = pick(x.shape(), other_axes(x.rank(), axes_));
    // As in NumPy, the indices' axes take the place of the indexed ones if those are adjacent, or else come first.
    const int64_t place = axes_.back() - axes_.front() + 1 == std::ssize(axes_) ? axes_.front() : 0;
    shape_ = kept.first(place) + index_shape_ + kept.from(place);
    window_axes_ = range(place) + range(place + std::ssize(index_shape_), std::ssize(shape_));
    if (product(index_shape_) > 0) check_bounds(subscripts);
  }

  Value read() const {
    if (product(shape_) == 0) return zeros({x_.dtype(), shape_});
    return gather(x_, coordinates(), {window_axes_, axes_, axes_}, slice_sizes());
  }

  Value write(Combiner combiner, const Value& values) const {
    bool fits = values.rank() <= std::ssize(shape_);
    for (int64_t i = 1; fits && i <= values.rank(); ++i) {
      fits = values.size(-i) == 1 || values.size(-i) == shape_[shape_.size() - i];
    }
    check(fits, "shape mismatch: value tensor of shape ", values.shape(),
          " cannot be broadcast to indexing result of shape ", shape_);
    if (product(shape_) == 0) return x_;
    const Value updates = broadcast_to(values, shape_);
    if (combiner == Combiner::replace && product(index_shape_) == 1) {
      Values starts(x_.rank(), constant(0, DType::s32));
      for (size_t i = 0; i < axes_.size(); ++i) starts[axes_[i]] = reshape(indices_[i], {});
      return dynamic_update_slice(x_, reshape(updates, slice_sizes()), starts);
    }
    // A bfloat16 count would stop at 256.
    const Value base = combiner == Combiner::add && product(index_shape_) > 1 ? widen(x_) : x_;
    return scatter(combiner, base, coordinates(), updates, {window_axes_, axes_, axes_}).to(x_.dtype());
  }

 private:
  void add(const Value& indices, int64_t axis) {
    try {
      index_shape_ = broadcast_shapes(index_shape_, indices.shape());
    } catch (const Error&) {
      fail(ErrorKind::index, "shape mismatch: indexing tensors could not be broadcast together with shapes ",
           index_shape_, ", ", indices.shape());
    }
    axes_.push_back(axis);
    indices_.push_back(indices);
  }

  void check_bounds(const std::vector<Subscript>& subscripts) {
    for (const auto& [index, axis] : subscripts) {
      if (is_mask(index)) continue;
      const auto place = std::ranges::find(axes_, axis) - axes_.begin();
      indices_[place] = checked_indices(index, x_.size(axis), Negatives::wrap);
    }
  }

  Value coordinates() const {
    const DType dtype = counting_type(std::ranges::max(pick(x_.shape(), axes_)));
    Values parts;
    for (const Value& indices : indices_) parts.push_back(broadcast_to(indices.to(dtype), index_shape_));
    return stack(parts, -1);
  }

  Dims slice_sizes() const {
    Dims sizes = x_.shape();
    for (const int64_t axis : axes_) sizes[axis] = 1;
    return sizes;
  }

  Value x_;
  // The indexed axes of x, ascending, and the indices into each, which broadcast to `index_shape_`.
  Dims axes_;
  Values indices_;
  Dims index_shape_;
  // The selection's own sizes, and which of its axes are axes of x.
  Dims shape_;
  Dims window_axes_;
};

Value index(const Value& x, const Subscripts& subscripts) { return Selection(x, placed(x, subscripts)).read(); }
const Lowering index_op{"index.Tensor", index, Strides::contiguous, Checks::own};

// x[mask] = values reads nothing. Values that are the same for every selected element make it a select, and any others
// say by their size how many elements the mask must select.
Value put_under_mask(Combiner combiner, const Value& x, const Subscript& subscript, const Value& values) {
  const auto& [mask, axis] = subscript;
  const Dims after = x.shape().from(axis + mask.rank());
  const int64_t rank = axis + 1 + std::ssize(after);
  check(values.rank() <= rank, "shape mismatch: value tensor of shape ", values.shape(),
        " cannot be broadcast to an indexing result with ", rank, " dimensions");
  const Dims sizes = Dims::filled(rank - values.rank(), 1) + values.shape();
  if (sizes[axis] != 1) {
    const Value written = Selection(x, {subscript}, sizes[axis]).write(combiner, values);
    const Value agrees = eq(count_nonzero(mask, all_axes(mask)), sizes[axis]);
    require(
        agrees, ErrorKind::runtime,
        text("shape mismatch: value tensor of shape ", values.shape(),
             " cannot be broadcast to the indexing result, as the mask does not select ", sizes[axis], " elements"));
    return where(agrees, written, x);
  }
  const Dims spread = sizes.first(axis) + Dims::filled(mask.rank(), 1) + sizes.from(axis + 1);
  const Value updates = broadcast_to(reshape(values, spread), x.shape());
  const Value selected = reshape(mask.to(DType::pred), mask.shape() + Dims::filled(after.size(), 1));
  return where(selected, combiner == Combiner::add ? x + updates : updates, x);
}

Value index_put(const Value& x, const Subscripts& subscripts, const Value& values, bool accumulate) {
  const std::vector<Subscript> tensors = placed(x, subscripts);
  const Combiner combiner = accumulate ? Combiner::add : Combiner::replace;
  const bool one_mask = tensors.size() == 1 && is_mask(tensors[0].index);
  check(values.dtype() == x.dtype() || (one_mask && !accumulate && values.numel() == 1),
        "Index put requires the source and destination dtypes match, got ", x.dtype(), " for the destination and ",
        values.dtype(), " for the source.");
  if (!one_mask) return Selection(x, tensors).write(combiner, values);
  return put_under_mask(combiner, x, tensors[0], values.numel() == 1 ? reshape(values, {}).to(x.dtype()) : values);
}
const Lowering index_put_op{"_index_put_impl_",
                            [](const Target& x, const Subscripts& subscripts, const Value& values, bool accumulate) {
                              x.assign_changes(index_put(x.value(), subscripts, values, accumulate),
                                               accumulate ? Combiner::add : Combiner::replace);
                            }};

}  // namespace
}  // namespace systolic::ops
