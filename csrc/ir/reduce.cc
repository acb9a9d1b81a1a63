#include "ir/reduce.h"

#include <array>

#include "ir/attributes.h"
#include "ir/program.h"
#include "ir/structure.h"

namespace systolic {
namespace {

Dims sorted_axes(const Value& x, const Dims& axes) {
  Dims result;
  for (const int64_t given : axes) {
    const int64_t axis = wrap_axis(given, x.rank());
    check(!result.contains(axis), "dim ", axis, " appears multiple times in the list of dims");
    result.push_back(axis);
  }
  std::sort(result.begin(), result.end());
  return x.rank() == 0 ? Dims{} : result;
}

Value with_kept_axes(const Value& reduced, Dims shape, const Dims& axes) {
  for (const int64_t axis : axes) shape[axis] = 1;
  return reshape(reduced, shape);
}

void check_one_shape(const Values& xs) {
  for (const Value& x : xs) check(x.shape() == xs[0].shape(), "expected equal sizes but got ", xs[0], " and ", x);
}

std::shared_ptr<const Program> closed(const Function& function) {
  check(function.captures.empty(), "a reducer or comparator cannot use a value from outside it");
  return function.program;
}

Values reduce_with(Op op, const Reducer& reducer, const Values& xs, const Values& identities, const Dims& shape,
                   const Dims& attributes) {
  check_one_shape(xs);
  Values inputs = xs;
  std::vector<Type> scalars;
  std::vector<Type> results;
  for (size_t i = 0; i < xs.size(); ++i) {
    inputs.push_back(identities.at(i).to(xs[i].dtype()));
    scalars.push_back({xs[i].dtype(), {}});
    results.push_back({xs[i].dtype(), shape});
  }
  std::vector<Type> both = scalars;
  both.insert(both.end(), scalars.begin(), scalars.end());
  const Function function = trace(both, [&](const Values& all) {
    const auto middle = all.begin() + std::ssize(xs);
    return reducer(Values(all.begin(), middle), Values(middle, all.end()));
  });
  check(function.result_types == scalars, "a reducer must give one scalar of each input's dtype");
  return make_nodes(op, results, inputs, attributes, {closed(function)});
}

}  // namespace

Value identity_of(Combiner combiner, DType dtype) {
  if (combiner == Combiner::add || combiner == Combiner::multiply)
    return constant(combiner == Combiner::multiply, dtype);
  check_implemented(!is_complex(dtype), "complex numbers have no order");
  return combiner == Combiner::max ? lowest(dtype) : highest(dtype);
}

Value reduce(Combiner combiner, const Value& x, const Dims& axes, bool keep) {
  const Dims reduced = sorted_axes(x, axes);
  if (reduced.empty()) return x;
  const Dims shape = pick(x.shape(), other_axes(x.rank(), reduced));
  const Value identity = identity_of(combiner, x.dtype());
  const Value result = x.numel() == 0 ? broadcast_to(identity, shape)
                                      : make_node(Op::reduce, {x.dtype(), shape}, std::array{x, identity},
                                                  pack(attributes::Reduce{combiner, reduced}));
  return keep ? with_kept_axes(result, x.shape(), reduced) : result;
}

Values reduce(const Reducer& reducer, const Values& xs, const Values& identities, const Dims& axes, bool keep) {
  const Value& first = xs.at(0);
  const Dims reduced = sorted_axes(first, axes);
  if (reduced.empty()) return xs;
  const Dims shape = pick(first.shape(), other_axes(first.rank(), reduced));
  Values results = reduce_with(Op::reduce_many, reducer, xs, identities, shape, pack(attributes::Axes{reduced}));
  if (keep) {
    for (Value& result : results) result = with_kept_axes(result, first.shape(), reduced);
  }
  return results;
}

Window Window::complete() const {
  const auto filled = [&](const Dims& given, int64_t usual, std::string_view name) {
    if (given.empty()) return Dims::filled(sizes.size(), usual);
    check(given.size() == sizes.size(), "expected ", sizes.size(), " values for ", name, " but got ", given);
    for (const int64_t entry : given) check(usual == 0 || entry > 0, name, " must be positive but is ", given);
    return given;
  };
  return {filled(sizes, 1, "the kernel size"),  filled(strides, 1, "the stride"),
          filled(pad_before, 0, "the padding"), filled(pad_after, 0, "the padding"),
          filled(dilations, 1, "the dilation"), filled(input_dilations, 1, "the stride")};
}

Dims Window::positions(const Dims& input_sizes) const {
  check(input_sizes.size() == sizes.size(), "a window of sizes ", sizes, " does not suit an input of sizes ",
        input_sizes);
  Dims counts;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const int64_t spread = input_sizes[i] == 0 ? 0 : (input_sizes[i] - 1) * input_dilations[i] + 1;
    const int64_t room = spread + pad_before[i] + pad_after[i] - ((sizes[i] - 1) * dilations[i] + 1);
    counts.push_back(room < 0 ? 0 : room / strides[i] + 1);
  }
  return counts;
}

Value reduce_window(Combiner combiner, const Value& x, const Window& window) {
  const Window whole = window.complete();
  return make_node(Op::reduce_window, {x.dtype(), whole.positions(x.shape())},
                   std::array{x, identity_of(combiner, x.dtype())}, pack(attributes::ReduceWindow{combiner, whole}));
}

Values reduce_window(const Reducer& reducer, const Values& xs, const Values& identities, const Window& window) {
  const Window whole = window.complete();
  return reduce_with(Op::reduce_window_many, reducer, xs, identities, whole.positions(xs.at(0).shape()), pack(whole));
}

Values first_maximum(const Values& a, const Values& b) {
  const Value larger = (b[0] > a[0]) | (eq(b[0], a[0]) & (b[1] < a[1]));
  const Value takes_b = larger | (is_nan(b[0]) & (~is_nan(a[0]) | (b[1] > a[1])));
  return {where(takes_b, b[0], a[0]), where(takes_b, b[1], a[1])};
}

Values first_maximum_identities(DType dtype) { return {lowest(dtype), highest(DType::s32)}; }

Value scatter_to_window_maxima(const Value& x, const Value& sources, const Window& window) {
  const Window whole = window.complete();
  check(product(whole.dilations) * product(whole.input_dilations) == 1, "XLA cannot scatter to dilated windows");
  const Dims expected = whole.positions(x.shape());
  check(sources.shape() == expected, "expected a gradient of sizes ", expected, " but got ", sources);
  return make_node(Op::select_and_scatter, x.type(), std::array{x, sources.to(x.dtype()), constant(0, x.dtype())},
                   pack(whole));
}

Values sort(const Values& xs, int64_t axis, const Precedes& precedes) {
  check_one_shape(xs);
  axis = wrap_axis(axis, xs.at(0).rank());
  if (xs[0].rank() == 0 || xs[0].size(axis) < 2) return xs;
  // XLA hands the comparator its scalars in pairs, array by array.
  std::vector<Type> pairs;
  for (const Value& x : xs) pairs.insert(pairs.end(), 2, {x.dtype(), {}});
  const Function comparator = trace(pairs, [&](const Values& all) {
    std::array<Values, 2> sides;
    for (size_t i = 0; i < all.size(); ++i) sides[i % 2].push_back(all[i]);
    return Values{precedes(sides[0], sides[1])};
  });
  return make_nodes(Op::sort, types_of(xs), xs, pack(attributes::Axis{axis}), {closed(comparator)});
}

std::pair<Value, Value> top_k(const Value& x, int64_t k) {
  check(0 <= k && k <= x.size(-1), "k is ", k, " but the last dimension of ", x, " has ", x.size(-1), " elements");
  const Dims shape = x.shape().with(x.rank() - 1, k);
  const Values results =
      make_nodes(Op::top_k, {{x.dtype(), shape}, {DType::s32, shape}}, {&x, 1}, pack(attributes::TopK{k}));
  return {results[0], results[1]};
}

}  // namespace systolic
