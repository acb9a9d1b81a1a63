#include "ir/gather.h"

#include <array>

#include "ir/attributes.h"
#include "ir/structure.h"

namespace systolic {
namespace {

void check_indices(const Value& x, const Value& indices, const IndexAxes& axes) {
  check(is_integer(indices.dtype()) && indices.size(-1) == std::ssize(axes.indexed_axes), "the indices ", indices,
        " do not address dimensions ", axes.indexed_axes, " of ", x);
  check(pick(x.shape(), axes.operand_batch_axes) == pick(indices.shape(), axes.index_batch_axes), "the indices ",
        indices, " do not have the other sizes of ", x);
  check(axes.window_axes.size() + axes.collapsed_axes.size() + axes.operand_batch_axes.size() == x.shape().size(),
        "the slices do not cover the dimensions of ", x);
}

Dims sliced_axes(const Value& x, const IndexAxes& axes) {
  return other_axes(x.rank(), axes.collapsed_axes + axes.operand_batch_axes);
}

IndexAxes whole_slices(const Value& x, const Value& indices, int64_t axis) {
  return {range(axis) + range(axis + indices.rank(), x.rank() + indices.rank() - 1), {axis}, {axis}};
}

IndexAxes single_elements(const Value& x, int64_t axis) {
  const Dims others = other_axes(x.rank(), {axis});
  return {{}, {axis}, {axis}, others, others};
}

int64_t indexed_axis(const Value& x, int64_t axis) {
  check_index(x.rank() > 0, "a tensor with no dimensions cannot be indexed");
  return wrap_axis(axis, x.rank());
}

}  // namespace

Value gather(const Value& x, const Value& indices, const IndexAxes& axes, const Dims& slice_sizes) {
  check_indices(x, indices, axes);
  const Dims window = pick(slice_sizes, sliced_axes(x, axes));
  Dims shape = indices.shape().first(indices.rank() - 1);
  for (size_t i = 0; i < window.size(); ++i) {
    check(axes.window_axes[i] <= std::ssize(shape), "the window dimensions ", axes.window_axes, " leave a gap");
    shape = shape.inserted(axes.window_axes[i], window[i]);
  }
  if (x.numel() == 0) return zeros({x.dtype(), shape});
  for (int64_t i = 0; i < x.rank(); ++i) check(slice_sizes[i] <= x.size(i), "cannot take ", slice_sizes, " out of ", x);
  return make_node(Op::gather, {x.dtype(), shape}, std::array{x, indices}, pack(attributes::Gather{axes, slice_sizes}));
}

Value scatter(Combiner combiner, const Value& x, const Value& indices, const Value& updates, const IndexAxes& axes,
              bool unique) {
  check_indices(x, indices, axes);
  const Dims window = pick(updates.shape(), axes.window_axes);
  const Dims room = pick(x.shape(), sliced_axes(x, axes));
  const bool fits =
      std::equal(window.begin(), window.end(), room.begin(), std::less_equal{}) &&
      pick(updates.shape(), other_axes(updates.rank(), axes.window_axes)) == indices.shape().first(indices.rank() - 1);
  check(fits, "cannot write ", updates, " into ", x, " at the indices ", indices);
  check_implemented(!is_complex(x.dtype()) || (combiner != Combiner::max && combiner != Combiner::min),
                    "complex numbers have no order");
  if (updates.numel() == 0) return x;
  return make_node(Op::scatter, x.type(), std::array{x, indices, updates.to(x.dtype())},
                   pack(attributes::Scatter{axes, combiner, unique}));
}

Value take(const Value& x, const Value& indices, int64_t axis) {
  axis = indexed_axis(x, axis);
  return gather(x, unsqueeze(indices, -1), whole_slices(x, indices, axis), x.shape().with(axis, 1));
}

Value put(Combiner combiner, const Value& x, const Value& indices, const Value& updates, int64_t axis, bool unique) {
  axis = indexed_axis(x, axis);
  return scatter(combiner, x, unsqueeze(indices, -1), updates, whole_slices(x, indices, axis), unique);
}

Value take_along_axis(const Value& x, const Value& indices, int64_t axis) {
  return gather(x, unsqueeze(indices, -1), single_elements(x, indexed_axis(x, axis)), Dims::filled(x.rank(), 1));
}

Value put_along_axis(Combiner combiner, const Value& x, const Value& indices, const Value& updates, int64_t axis,
                     bool unique) {
  return scatter(combiner, x, unsqueeze(indices, -1), updates, single_elements(x, indexed_axis(x, axis)), unique);
}

}  // namespace systolic
