#include "views/view.h"

#include "ir/elementwise.h"
#include "ir/flat_rows.h"
#include "ir/gather.h"
#include "ir/structure.h"
#include "views/route.h"

namespace systolic::views {
namespace {

bool moves_along(const View& view, size_t axis) { return view.type.shape[axis] > 1 && view.strides[axis] != 0; }

// The view's sizes, with 1 where it only repeats an element.
Dims distinct_sizes(const View& view) {
  Dims sizes = view.type.shape;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (view.strides[axis] == 0) sizes[axis] = 1;
  }
  return sizes;
}

Runs runs_of(const View& view, const Dims& order) {
  Runs runs;
  for (const int64_t axis : order) {
    if (moves_along(view, axis)) runs.push_back({view.type.shape[axis], view.strides[axis]});
  }
  return runs;
}

bool is_all_of(int64_t count, const Runs& runs, int64_t offset) {
  for (const Run& run : runs) {
    if (run.size * run.stride != count) return false;
    count = run.stride;
  }
  return offset == 0 && count == 1;
}

// Each element's place in the flat contents, for the gather or scatter of last resort.
Value addresses(const Runs& runs, int64_t offset, int64_t count) {
  const DType dtype = count <= INT32_MAX ? DType::s32 : DType::s64;
  Dims shape;
  for (const Run& run : runs) shape.push_back(run.size);
  Value result = input(offset, dtype);
  for (int64_t i = 0; i < std::ssize(runs); ++i) result = result + iota(shape, i, dtype) * runs[i].stride;
  return result;
}

// An expanded tensor can be filled, since all writes to one place then agree.
Value without_repeats(const View& view, const Value& update) {
  const Dims sizes = distinct_sizes(view);
  if (sizes == view.type.shape) return update;
  check(update.op() == Op::broadcast && update.input(0).rank() == 0,
        "unsupported operation: more than one element of the written-to tensor refers to a single memory location "
        "(its strides are ",
        view.strides, "). Please clone() the tensor before performing the operation.");
  return broadcast_to(update.input(0), sizes);
}

// Rows of `width` elements.
Value in_groups(const Value& x, int64_t width) {
  if (x.rank() > 0 && x.size(-1) == width) return x;
  const int64_t groups = ceil_div(x.numel(), width);
  return reshape(pad_axis(flatten(x), 0, 0, 0, groups * width - x.numel()), {groups, width});
}

}  // namespace

int64_t View::reach() const {
  int64_t last = offset;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (type.shape[axis] == 0) return 0;
    last += (type.shape[axis] - 1) * strides[axis];
  }
  return (last + 1) * byte_width(type.dtype);
}

Dims View::memory_order() const {
  Dims order = range(type.rank());
  for (size_t i = 0; i < order.size(); ++i) {
    for (size_t j = i + 1; j < order.size() && moves_along(*this, i); ++j) {
      if (moves_along(*this, j) && strides[order[j]] > strides[order[i]]) std::swap(order[i], order[j]);
    }
  }
  return order;
}

bool View::covers(int64_t bytes) const {
  return type.bytes() == bytes && is_all_of(type.numel(), runs_of(*this, memory_order()), offset);
}

bool View::may_overlap() const {
  if (distinct_sizes(*this) != type.shape) return true;
  int64_t span = 1;
  const Runs runs = runs_of(*this, memory_order());
  for (size_t i = runs.size(); i-- > 0; span += (runs[i].size - 1) * runs[i].stride) {
    if (runs[i].stride < span) return true;
  }
  return false;
}

Value read(const Value& contents, const View& view) {
  if (view.type.shape.contains(0)) return zeros(view.type);
  Value x = reinterpret(contents, view.type.dtype);
  const Dims order = view.memory_order();
  const Runs runs = runs_of(view, order);
  if (!is_all_of(x.numel(), runs, view.offset)) {
    const std::optional<Route> route = find_route(x.shape(), runs, view.offset);
    x = route ? follow(*route, x) : take(flatten(x), addresses(merged(runs), view.offset, x.numel()), 0);
  }
  if (!std::ranges::is_sorted(order)) {
    x = transpose(reshape(x, pick(distinct_sizes(view), order)), inverse_permutation(order));
  } else {
    x = reshape(x, distinct_sizes(view));
  }
  return broadcast_to(x, view.type.shape);
}

Value write(const Value& contents, int64_t storage_bytes, const View& view, const Value& update) {
  check(update.type() == view.type, "cannot write ", update, " to a tensor that is ", view.type);
  if (view.type.shape.contains(0)) return contents;
  const Dims order = view.memory_order();
  const Runs runs = runs_of(view, order);
  Value part = transpose(without_repeats(view, update), order);
  const int64_t count = ceil_div(storage_bytes, byte_width(view.type.dtype));
  if (is_all_of(count, runs, view.offset)) return unfolded(part);

  // Turning the other bytes into bools would lose their values.
  if (contents.defined() && contents.dtype() != DType::pred && part.dtype() == DType::pred) part = part.to(DType::u8);
  const Value x = contents.defined() ? reinterpret(contents, part.dtype()) : zeros({part.dtype(), {count}});
  if (const std::optional<Route> route = find_route(x.shape(), runs, view.offset)) return replace(*route, x, part);
  const Value places = addresses(merged(runs), view.offset, x.numel());
  return reshape(put(Combiner::replace, flatten(x), places, reshape(part, places.shape()), 0), x.shape());
}

Value write_changes(const Value& contents, int64_t storage_bytes, const View& view, const Value& update, Combiner how) {
  const DType dtype = view.type.dtype;
  const Value x =
      contents.defined() ? reinterpret(contents, dtype) : zeros({dtype, {storage_bytes / byte_width(dtype)}});
  const Value old = read(x, view);
  Runs runs;
  for (int64_t axis = 0; axis < view.type.rank(); ++axis) runs.push_back({view.type.shape[axis], view.strides[axis]});
  const Value is_same = eq(update, old) | (is_nan(update) & is_nan(old));
  const Value places = where(is_same, -1, addresses(runs, view.offset, x.numel()));
  const Value updates = how == Combiner::add && dtype != DType::pred ? update - old : update;
  return reshape(put(how, flatten(x), places, updates, 0), x.shape());
}

Value reinterpret(const Value& contents, DType dtype) {
  const DType from = contents.dtype();
  if (from == dtype) return contents;
  if (from == DType::pred) return reinterpret(contents.to(DType::u8), dtype);
  if (dtype == DType::pred) return reinterpret(contents, DType::u8).to(DType::pred);
  if (is_complex(from)) return reinterpret(stack({real(contents), imag(contents)}, -1), dtype);
  if (is_complex(dtype)) {
    const Value pairs = in_groups(reinterpret(contents, real_type(dtype)), 2);
    return squeeze(complex(slice_axis(pairs, -1, 0, 1), slice_axis(pairs, -1, 1, 2)), -1);
  }
  const int64_t ratio = byte_width(dtype) / byte_width(from);
  return bitcast(ratio > 1 ? in_groups(contents, ratio) : contents, dtype);
}

}  // namespace systolic::views
