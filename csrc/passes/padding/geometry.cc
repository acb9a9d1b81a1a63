#include "passes/padding/geometry.h"

#include <limits>

#include "ir/elementwise.h"
#include "ir/gather.h"
#include "ir/structure.h"

namespace systolic::padding {
namespace {

bool is_unit(const Size& size) { return !size.varies() && size.value == 1; }

bool has_holes(const Factors& layout) {
  return std::any_of(layout.begin() + (layout.empty() ? 0 : 1), layout.end(),
                     [](const Factor& one) { return one.size.varies(); });
}

}  // namespace

SmallVector<Group, 6> groups_of(Sizes from, Sizes to) {
  struct Side {
    Sizes rest;
    size_t taken = 0;
    std::pair<int64_t, uint64_t> count{1, 1};

    bool take() {
      if (taken == rest.size()) return false;
      count = {count.first * rest[taken].value, count.second * rest[taken].first};
      ++taken;
      return true;
    }
  };
  const auto trimmed = [](Sizes axes) {
    while (!axes.empty() && is_unit(axes.front())) axes = axes.subspan(1);
    return axes;
  };
  SmallVector<Group, 6> groups;
  for (from = trimmed(from), to = trimmed(to); !from.empty() || !to.empty();) {
    Side a{from};
    Side b{to};
    a.take();
    b.take();
    // The counts must have been equal in the first program too, or they are equal by chance.
    while (a.count != b.count && (a.count < b.count ? a.take() || b.take() : b.take() || a.take())) continue;
    groups.push_back({from.first(a.taken), to.first(b.taken)});
    from = trimmed(from.subspan(a.taken));
    to = trimmed(to.subspan(b.taken));
  }
  return groups;
}

Value poison(DType dtype) {
  return is_inexact(dtype) ? constant(std::numeric_limits<double>::quiet_NaN(), dtype) : highest(dtype);
}

int64_t capacity_of(const Factors& layout) {
  Dims capacities;
  for (const Factor& factor : layout) capacities.push_back(factor.capacity);
  return product(capacities);
}

Geometry::Geometry(const SizedProgram& sized, std::vector<int64_t> buckets)
    : buckets_(std::move(buckets)), parts_(buckets_.size()), real_positions_(buckets_.size()) {
  for (const Step& step : sized.steps) {
    if (step.instruction.op != Op::reshape) continue;
    for (const Group& group : groups_of(sized.steps[step.inputs[0]].shape, step.shape)) {
      if (group.to.size() == 1) learn_factors(group.to[0], group.from);
      if (group.from.size() == 1) learn_factors(group.from[0], group.to);
    }
  }
  for (const Symbol& symbol : sized.symbols) capacities_.push_back(capacity_of(factors(symbol.size)));
}

void Geometry::learn_factors(const Size& whole, Sizes parts) {
  if (!whole.varies() || !parts_[whole.symbol].empty()) return;
  const auto leads_back = [&](const auto& self, const Size& part) -> bool {
    return part.symbol == whole.symbol ||
           std::ranges::any_of(parts_[part.symbol], [&](const Size& inner) { return self(self, inner); });
  };
  if (std::ranges::none_of(parts, [&](const Size& part) { return leads_back(leads_back, part); }))
    parts_[whole.symbol] = parts;
}

Dims Geometry::capacities(Sizes shape) const {
  Dims result;
  for (const Size& size : shape) result.push_back(capacity(size));
  return result;
}

Factors Geometry::factors(Sizes axes) const {
  Factors layout;
  for (const Size& size : axes) {
    const Factors own = !parts_[size.symbol].empty()
                            ? factors(parts_[size.symbol])
                            : Factors{{size, size.varies() ? buckets_[size.symbol] : size.value}};
    for (const Factor& factor : own) {
      if (!factor.size.varies() && !layout.empty() && !layout.back().size.varies()) {
        layout.back() = prefix(layout.back().capacity * factor.capacity)[0];
      } else if (!is_unit(factor.size)) {
        layout.push_back(factor);
      }
    }
  }
  return layout;
}

Value Geometry::scalar(const Size& size, DType dtype) {
  if (!size.varies()) return constant(size.value, dtype);
  Value& known = scalars_[{size.symbol, dtype}];
  if (!known.defined()) {
    known = is_floating(dtype) ? make_node(Op::number, {dtype, {}}, std::span<const Value>{}, {size.value})
                               : input(size.value, dtype);
  }
  return known;
}

uint32_t Geometry::symbol_of(const Value& scalar) const {
  const auto found =
      std::ranges::find_if(scalars_, [&](const auto& one) { return one.second.node() == scalar.node(); });
  return found == scalars_.end() ? 0 : found->first.first;
}

Value Geometry::indices(const Factors& layout) {
  if (!has_holes(layout)) return iota(capacity_of(layout));
  Dims shape;
  for (const Factor& factor : layout) shape.push_back(factor.capacity);
  Value index = iota(shape, 0);
  for (int64_t i = 1; i < std::ssize(layout); ++i) index = index * scalar(layout[i].size) + iota(shape, i);
  return flatten(index);
}

Value Geometry::is_real(const Size& size) {
  Value& known = real_positions_[size.symbol];
  if (known.defined()) return known;
  const Factors layout = factors(size);
  Dims shape;
  for (const Factor& factor : layout) shape.push_back(factor.capacity);
  Value real;
  for (int64_t i = 0; i < std::ssize(layout); ++i) {
    if (!layout[i].size.varies()) continue;
    const Value within = iota(shape, i) < scalar(layout[i].size);
    real = real.defined() ? real & within : within;
  }
  expect(real.defined());
  return known = flatten(real);
}

Value Geometry::is_real(Sizes shape, const Dims& axes) {
  Value real;
  for (const int64_t axis : axes) {
    if (!shape[axis].varies()) continue;
    const Value along =
        reshape(is_real(shape[axis]), Dims::filled(shape.size() - axis, 1).with(0, capacity(shape[axis])));
    real = real.defined() ? real & along : along;
  }
  return real;
}

Value Geometry::masked(const Value& x, Sizes shape, const Dims& axes, const Operand& fill) {
  const Value real = is_real(shape, axes);
  return real.defined() ? where(real, x, fill) : x;
}

Value Geometry::plain(const Value& x, Sizes shape, const Dims& axes) {
  Value result = x;
  for (const int64_t axis : axes) {
    if (shape[axis].varies()) result = relaid(result, axis, factors(shape[axis]), prefix(capacity(shape[axis])));
  }
  return result;
}

Value Geometry::settled(const Value& x, Sizes shape, const Dims& axes) {
  Value result = x;
  for (const int64_t axis : axes) result = relaid(result, axis, prefix(x.size(axis)), factors(shape[axis]));
  return result;
}

Value Geometry::relaid(const Value& x, int64_t axis, const Factors& from, const Factors& to) {
  if (from == to) return x;
  if (!has_holes(from) && !has_holes(to)) {
    const int64_t wanted = capacity_of(to);
    return wanted <= x.size(axis) ? slice_axis(x, axis, 0, wanted)
                                  : pad_axis(x, poison(x.dtype()), axis, 0, wanted - x.size(axis));
  }
  // Takes each true index apart by the true sizes, and puts it together by the capacities.
  Value rest = indices(to);
  Value position = zeros_like(rest);
  int64_t stride = 1;
  for (size_t i = has_holes(from) ? from.size() : 0; i-- > 1; stride *= from[i].capacity) {
    position = position + rest % scalar(from[i].size) * stride;
    rest = rest / scalar(from[i].size);
  }
  return take(x, position + rest * stride, axis);
}

}  // namespace systolic::padding
