#include "ir/structure.h"

#include <array>

#include "ir/attributes.h"

namespace systolic {
namespace {

// One scalar repeated, which stays just that however its elements are moved.
bool is_splat(const Value& x) { return x.op() == Op::broadcast && x.node()->inputs[0]->type.shape.empty(); }

Value splat_like(const Value& splat, const Dims& shape) { return broadcast_to(splat.input(0), shape); }

void check_one_per_axis(const Value& x, size_t count) {
  check(count == x.shape().size(), "expected one entry for each dimension of ", x, " but got ", count);
}

void check_distinct_axes(const Dims& axes, int64_t rank) {
  for (const int64_t* axis = axes.begin(); axis != axes.end(); ++axis) {
    check(0 <= *axis && *axis < rank && std::find(axes.begin(), axis, *axis) == axis, "the dimensions ", axes,
          " must be distinct and below ", rank);
  }
}

void append_starts(Values& inputs, const Values& starts) {
  DType dtype = DType::s32;
  for (const Value& start : starts) {
    check(start.rank() == 0 && is_integer(start.dtype()), "a start must be one integer, not ", start);
    if (byte_width(start.dtype()) == 8) dtype = DType::s64;
  }
  for (const Value& start : starts) inputs.push_back(start.to(dtype));
}

Values start_on_axis(int64_t rank, int64_t axis, const Value& start) {
  Values starts(rank, constant(0, start.dtype()));
  starts.at(axis) = start;
  return starts;
}

int64_t real_axis(const Value& x, int64_t axis) {
  check_index(x.rank() > 0, "dimension ", axis, " was asked of a tensor that has no dimensions");
  return wrap_axis(axis, x.rank());
}

}  // namespace

Value full(const Dims& shape, const Operand& fill, DType dtype) { return broadcast_to(fill.to(dtype), shape); }

Value iota(const Dims& shape, int64_t axis, DType dtype) {
  check(!shape.empty(), "a scalar has no index");
  const DType counted = is_integer(dtype) || dtype == DType::f32 || dtype == DType::f64 ? dtype : DType::s32;
  return make_node(Op::iota, {counted, shape}, std::span<const Value>{},
                   pack(attributes::Axis{wrap_axis(axis, std::ssize(shape))}))
      .to(dtype);
}

Value broadcast_in_dim(const Value& x, const Dims& shape, const Dims& axes) {
  check_one_per_axis(x, axes.size());
  check_distinct_axes(axes, std::ssize(shape));
  for (size_t i = 0; i < axes.size(); ++i) {
    check(x.shape()[i] == 1 || x.shape()[i] == shape[axes[i]], "cannot broadcast sizes ", x.shape(), " to ", shape);
  }
  if (x.shape() == shape && std::is_sorted(axes.begin(), axes.end())) return x;
  if (is_splat(x)) return splat_like(x, shape);
  return make_node(Op::broadcast, {x.dtype(), shape}, x, pack(attributes::Axes{axes}));
}

Value broadcast_to(const Value& x, const Dims& shape) {
  if (x.shape() == shape) return x;
  check(x.shape().size() <= shape.size(), "cannot broadcast sizes ", x.shape(), " to ", shape);
  return broadcast_in_dim(x, shape, range(std::ssize(shape) - x.rank(), std::ssize(shape)));
}

Value reshape(const Value& x, const Dims& shape) {
  if (x.shape() == shape) return x;
  check(x.numel() == product(shape), "cannot reshape ", x, " to ", shape);
  if (x.op() == Op::reshape) return reshape(x.input(0), shape);
  if (is_splat(x)) return splat_like(x, shape);
  return make_node(Op::reshape, {x.dtype(), shape}, x);
}

Value unsqueeze(const Value& x, int64_t axis) {
  return reshape(x, x.shape().inserted(wrap_axis(axis, x.rank() + 1), 1));
}

Value squeeze(const Value& x, int64_t axis) { return reshape(x, x.shape().without(real_axis(x, axis))); }

Value transpose(const Value& x, const Dims& order) {
  check_one_per_axis(x, order.size());
  check_distinct_axes(order, x.rank());
  if (std::is_sorted(order.begin(), order.end())) return x;
  if (x.op() == Op::transpose) return transpose(x.input(0), pick(x.as<attributes::Axes>().axes, order));
  const Dims shape = pick(x.shape(), order);
  if (is_splat(x)) return splat_like(x, shape);
  return make_node(Op::transpose, {x.dtype(), shape}, x, pack(attributes::Axes{order}));
}

Value swap_axes(const Value& x, int64_t a, int64_t b) {
  Dims order = range(x.rank());
  std::swap(order[real_axis(x, a)], order[real_axis(x, b)]);
  return transpose(x, order);
}

Value move_axis(const Value& x, int64_t from, int64_t to) {
  from = real_axis(x, from);
  return transpose(x, range(x.rank()).without(from).inserted(real_axis(x, to), from));
}

Value reverse(const Value& x, const Dims& axes) {
  check_distinct_axes(axes, x.rank());
  return axes.empty() ? x : make_node(Op::reverse, x.type(), x, pack(attributes::Axes{axes}));
}

Value slice(const Value& x, const Dims& starts, const Dims& stops, const Dims& steps) {
  const Dims strides = steps.empty() ? Dims::filled(x.rank(), 1) : steps;
  for (const Dims* list : {&starts, &stops, &strides}) check_one_per_axis(x, list->size());
  Dims shape = x.shape();
  for (size_t i = 0; i < shape.size(); ++i) {
    check(0 <= starts[i] && starts[i] <= stops[i] && stops[i] <= shape[i] && strides[i] > 0, "cannot slice ", x,
          " from ", starts, " to ", stops, " in steps of ", strides);
    shape[i] = ceil_div(stops[i] - starts[i], strides[i]);
  }
  if (shape == x.shape()) return x;
  if (is_splat(x)) return splat_like(x, shape);
  return make_node(Op::slice, {x.dtype(), shape}, x, pack(attributes::Slice{starts, stops, strides}));
}

Value slice_axis(const Value& x, int64_t axis, int64_t start, int64_t stop, int64_t step) {
  axis = real_axis(x, axis);
  return slice(x, Dims::filled(x.rank(), 0).with(axis, start), x.shape().with(axis, stop),
               Dims::filled(x.rank(), 1).with(axis, step));
}

Value slice_at(const Value& x, int64_t axis, int64_t index) {
  return squeeze(slice_axis(x, axis, index, index + 1), axis);
}

Value dynamic_slice(const Value& x, const Values& starts, const Dims& sizes) {
  check_one_per_axis(x, starts.size());
  check_one_per_axis(x, sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) check(sizes[i] <= x.shape()[i], "cannot take ", sizes, " out of ", x);
  if (sizes == x.shape()) return x;
  if (is_splat(x)) return splat_like(x, sizes);
  Values inputs{x};
  append_starts(inputs, starts);
  return make_node(Op::dynamic_slice, {x.dtype(), sizes}, inputs);
}

Value dynamic_update_slice(const Value& x, const Value& update, const Values& starts) {
  check_one_per_axis(x, starts.size());
  check_one_per_axis(x, update.shape().size());
  for (int64_t i = 0; i < x.rank(); ++i) check(update.size(i) <= x.size(i), "cannot write ", update, " into ", x);
  if (update.shape() == x.shape()) return update.to(x.dtype());
  if (update.numel() == 0) return x;
  Values inputs{x, update.to(x.dtype())};
  append_starts(inputs, starts);
  return make_node(Op::dynamic_update_slice, x.type(), inputs);
}

Value dynamic_slice_axis(const Value& x, int64_t axis, const Value& start, int64_t size) {
  axis = real_axis(x, axis);
  return dynamic_slice(x, start_on_axis(x.rank(), axis, start), x.shape().with(axis, size));
}

Value dynamic_update_axis(const Value& x, const Value& update, int64_t axis, const Value& start) {
  return dynamic_update_slice(x, update, start_on_axis(x.rank(), real_axis(x, axis), start));
}

Value pad(const Value& x, const Operand& fill, const Dims& before, const Dims& after, const Dims& between) {
  const Dims gaps = between.empty() ? Dims::filled(x.rank(), 0) : between;
  for (const Dims* list : {&before, &after, &gaps}) check_one_per_axis(x, list->size());
  check(fill.shape().empty(), "the padding value must be a scalar but has sizes ", fill.shape());
  Dims shape = x.shape();
  bool pads = false;
  for (size_t i = 0; i < shape.size(); ++i) {
    check(gaps[i] >= 0, "the padding between elements cannot be ", gaps[i]);
    shape[i] += before[i] + after[i] + std::max<int64_t>(shape[i] - 1, 0) * gaps[i];
    pads |= before[i] != 0 || after[i] != 0 || gaps[i] != 0;
  }
  if (!pads) return x;
  if (x.numel() == 0) return full(shape, fill, x.dtype());
  return make_node(Op::pad, {x.dtype(), shape}, std::array{x, fill.to(x.dtype())},
                   pack(attributes::Pad{before, after, gaps}));
}

Value pad_axis(const Value& x, const Operand& fill, int64_t axis, int64_t before, int64_t after, int64_t between) {
  axis = real_axis(x, axis);
  const Dims none = Dims::filled(x.rank(), 0);
  return pad(x, fill, none.with(axis, before), none.with(axis, after), none.with(axis, between));
}

Value concatenate(const Values& parts, int64_t axis) {
  check(!parts.empty(), "expected at least one tensor to concatenate");
  const Value& first = parts.front();
  axis = real_axis(first, axis);
  Type type{first.dtype(), first.shape().with(axis, 0)};
  Values inputs;
  for (const Value& part : parts) {
    check(part.dtype() == first.dtype() && part.rank() == first.rank() &&
              part.shape().with(axis, 0) == first.shape().with(axis, 0),
          "cannot concatenate ", first, " and ", part, " along dimension ", axis);
    type.shape[axis] += part.size(axis);
    if (part.size(axis) > 0) inputs.push_back(part);
  }
  return inputs.size() == 1 ? inputs.front()
                            : make_node(Op::concatenate, std::move(type), inputs, pack(attributes::Axis{axis}));
}

Value stack(const Values& parts, int64_t axis) {
  Values layers;
  layers.reserve(parts.size());
  for (const Value& part : parts) layers.push_back(unsqueeze(part, axis));
  return concatenate(layers, axis);
}

Value constrain(const Value& x, int64_t mesh, const Sharding& sharding) {
  return make_node(Op::constraint, x.type(), x, pack(attributes::Constraint{mesh, sharding}));
}

}  // namespace systolic
