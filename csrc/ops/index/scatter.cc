// gather and the scatter family, whose index names single elements along one dimension.
#include "ir/attributes.h"
#include "ops/index/scatter_reduce.h"
#include "ops/pointwise/pointwise.h"
#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {

Combiner combiner_named(std::string_view reduction) {
  if (reduction == "sum" || reduction == "add" || reduction == "mean") return Combiner::add;
  if (reduction == "prod" || reduction == "multiply") return Combiner::multiply;
  if (reduction == "amax" || reduction == "max") return Combiner::max;
  check(reduction == "amin" || reduction == "min", "reduce argument must be either sum, prod, mean, amax or amin, got ",
        reduction);
  return Combiner::min;
}

Value reduce_into(const Value& x, const Value& updates, std::string_view reduction, bool include_self,
                  const Writer& write) {
  const Combiner combiner = combiner_named(reduction);
  const Value counts = write(Combiner::add, zeros({DType::s32, x.shape()}), full(updates.shape(), 1, DType::s32));
  const Value total =
      write(combiner, include_self ? x : where(counts > 0, identity_of(combiner, x.dtype()), x), updates);
  if (reduction != "mean") return total;
  const Value terms = include_self ? counts + 1 : maximum(counts, 1);
  if (is_inexact(x.dtype())) return (widen(total) / terms).to(x.dtype());
  // Integers round down, where XLA's division rounds toward zero.
  return (total / terms - (total % terms < 0).to(DType::s32)).to(x.dtype());
}

namespace {

Value corner(const Value& x, const Dims& sizes) { return slice(x, Dims::filled(x.rank(), 0), sizes); }

// The part of x that an index, which may be smaller on the other dimensions, can reach.
Value reachable(const Value& x, const Value& index, int64_t dim) {
  check(index.rank() == x.rank(), "Index tensor must have the same number of dimensions as input tensor");
  return corner(x, index.shape().with(wrap_axis(dim, x.rank()), x.size(dim)));
}

// An index that was only expanded along some axes names whole slices, which a TPU moves far faster than elements.
// This gives it back with size 1 on those axes.
Value unexpanded(const Value& index) {
  if (index.op() != Op::broadcast) return index;
  const Value source = index.input(0);
  const Dims axes = index.as<attributes::Axes>().axes;
  if (!std::ranges::is_sorted(axes)) return index;
  Dims sizes = Dims::filled(index.rank(), 1);
  for (size_t i = 0; i < axes.size(); ++i) sizes[axes[i]] = source.shape()[i];
  return reshape(source, sizes);
}

// How XLA is to read an index along `dim` of x.
struct Addressing {
  Value indices;
  IndexAxes axes;
  Dims slice_sizes;
};

Addressing addressing(const Value& x, const Value& index, int64_t dim) {
  const int64_t axis = wrap_axis(dim, x.rank());
  const Value compact = unexpanded(index);
  Addressing result{{}, {{}, {axis}, {axis}}, Dims::filled(x.rank(), 1)};
  Dims sizes;
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (i != axis && compact.size(i) == 1) {
      result.axes.window_axes.push_back(i);
      result.slice_sizes[i] = index.size(i);
      continue;
    }
    if (i != axis) {
      result.axes.operand_batch_axes.push_back(i);
      result.axes.index_batch_axes.push_back(std::ssize(sizes));
    }
    sizes.push_back(index.size(i));
  }
  const Value checked = checked_indices(compact, x.size(axis));
  result.indices = reshape(broadcast_to(checked, compact.shape().with(axis, index.size(axis))), sizes + Dims{1});
  return result;
}

Value gather_along(const Value& input, int64_t dim, const Value& index) {
  if (index.numel() == 0) return zeros({input.dtype(), index.shape()});
  const Value x = reachable(at_least_1d(input), at_least_1d(index), dim);
  const Addressing at = addressing(x, at_least_1d(index), dim);
  return reshape(gather(x, at.indices, at.axes, at.slice_sizes), index.shape());
}
const Lowering gather_op{"gather", gather_along};

// Hands `update` the part of x that the index reaches, the sources that it uses, and the way to write them.
Value scatter_with(const Value& input, int64_t dim, const Value& given_index, const Operand& source,
                   const std::function<Value(const Value&, const Value&, const Writer&)>& update) {
  if (given_index.numel() == 0) return input;
  const Value x = at_least_1d(input);
  const Value index = at_least_1d(given_index);
  const Value part = reachable(x, index, dim);
  const Addressing at = addressing(part, index, dim);
  const Value sources = source.is_number() ? broadcast_to(stored_as(source, x.dtype()), index.shape())
                                           : corner(at_least_1d(source.value()), index.shape());
  const Value written = update(part, sources, [&](Combiner combiner, const Value& base, const Value& updates) {
    return scatter(combiner, base, at.indices, updates, at.axes);
  });
  return reshape(dynamic_update_slice(x, written, Values(x.rank(), constant(0, DType::s32))), input.shape());
}

Value scatter_reduce(const Value& x, int64_t dim, const Value& index, const Operand& source, std::string_view reduction,
                     bool include_self) {
  return scatter_with(x, dim, index, source, [&](const Value& part, const Value& sources, const Writer& write) {
    if (combiner_named(reduction) != Combiner::add) return reduce_into(part, sources, reduction, include_self, write);
    return reduce_into(widen(part), widen(sources), reduction, include_self, write).to(x.dtype());
  });
}
const Lowering scatter_reduce_op{"scatter_reduce.two", scatter_reduce};
const Lowering scatter_legacy_reduce_op{
    "scatter.reduce scatter.value_reduce",
    [](const Value& x, int64_t dim, const Value& index, const Operand& source, std::string_view reduction) {
      return scatter_reduce(x, dim, index, source, reduction, true);
    }};

template <Combiner combiner>
Value scatter_along(const Value& x, int64_t dim, const Value& index, const Operand& source) {
  return scatter_with(x, dim, index, source, [](const Value& part, const Value& sources, const Writer& write) {
    // A bfloat16 count would stop at 256.
    return combiner == Combiner::add ? write(combiner, widen(part), widen(sources)).to(part.dtype())
                                     : write(combiner, part, sources);
  });
}
const Lowering scatter_op{"scatter.src scatter.value", scatter_along<Combiner::replace>};
const Lowering scatter_add_op{"scatter_add", scatter_along<Combiner::add>};

}  // namespace
}  // namespace systolic::ops
