#include "ir/gather.h"
#include "passes/tuning/rules.h"

namespace systolic::tuning {
namespace {

bool is_zero(const Value& x) {
  return x.op() == Op::constant && x.rank() == 0 && x.as<attributes::Literal>().bits[0] == 0;
}

// `axis` counts from the end, as broadcasting does.
bool varies_along(const Value& x, int64_t axis) { return x.rank() >= -axis && x.size(axis) > 1; }

// The elements of x at `places`. Cheap ops are done after the picking, so that their whole results need not exist.
Value picked(const Value& x, const Value& places, int64_t axis, int depth = 0) {
  constexpr int kDeepest = 8;
  if (!varies_along(x, axis)) return x;
  const Op op = x.op();
  if (depth == kDeepest || (op != Op::neg && op != Op::sub && op != Op::convert)) {
    return take_along_axis(broadcast_to(x, places.shape().with(places.rank() + axis, x.size(axis))), places, axis);
  }
  Values inputs;
  Dims shape;
  for (size_t i = 0; i < x.node()->inputs.size(); ++i) {
    shape = broadcast_shapes(shape, inputs.emplace_back(picked(x.input(i), places, axis, depth + 1)).shape());
  }
  return make_node(op, {x.dtype(), shape}, inputs);
}

}  // namespace

// sum(where(iota == label, x, 0)) is one element of each row. With it, a cross-entropy never stores its
// log-probabilities, and its gradient needs no sum over the classes.
Value one_hot_sum_as_pick(const Value& node) {
  if (node.op() != Op::reduce || node.input(0).op() != Op::select) return node;
  const auto [combiner, axes] = node.as<attributes::Reduce>();
  const Value choice = node.input(0);
  const Value is_label = choice.input(0);
  if (axes.size() != 1 || combiner != Combiner::add || !is_zero(choice.input(2)) || is_label.op() != Op::compare ||
      is_label.as<attributes::Compare>().comparison != Comparison::eq) {
    return node;
  }
  const int64_t axis = axes[0] - choice.rank();
  const Value classes = is_label.input(0);
  const Value label = is_label.input(1);
  if (classes.op() != Op::iota || classes.type() != Type{DType::s32, choice.shape()} ||
      classes.as<attributes::Axis>().axis != axes[0] || varies_along(label, axis)) {
    return node;
  }
  const Value places = broadcast_to(label, choice.shape().with(axes[0], 1));
  const Value is_found = (places >= 0) & (places < choice.size(axis));
  return reshape(where(is_found, picked(choice.input(1), places, axis), 0), node.shape());
}

}  // namespace systolic::tuning
