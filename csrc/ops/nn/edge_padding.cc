// Padding with a mirror image of the input, or with copies of its edge. A negative amount crops.
#include "ops/nn/spatial.h"

namespace systolic::ops {
namespace {

enum class Edge : uint8_t { reflect, replicate };

struct Margins {
  int64_t axis;
  int64_t before;
  int64_t after;

  int64_t added_before() const { return std::max<int64_t>(before, 0); }
  int64_t added_after() const { return std::max<int64_t>(after, 0); }
};

// `padding` starts with the last axis.
std::vector<Margins> checked_margins(Edge edge, const Type& x, const Dims& given, int64_t spatial) {
  const Dims padding = per_axis(given, 2 * spatial, "padding");
  check_image(x, spatial);
  check_dtype(x.dtype != DType::pred, x.dtype);
  std::vector<Margins> all;
  for (int64_t i = 0; i < spatial; ++i) {
    const Margins& m = all.emplace_back(Margins{x.rank() - 1 - i, padding[2 * i], padding[2 * i + 1]});
    const int64_t size = x.shape[m.axis];
    check(edge == Edge::replicate || std::max(m.before, m.after) < size,
          "Padding size should be less than the corresponding input dimension, but got: padding (", m.before, ", ",
          m.after, ") at dimension ", m.axis, " of input ", x.shape);
    check(size + m.before + m.after >= 0, "input ", x.shape, " is too small for the padding ", padding);
  }
  return all;
}

template <Edge edge, int64_t spatial>
Value pad_edges(const Value& x, const Dims& padding) {
  Value y = x;
  for (const Margins& m : checked_margins(edge, x.type(), padding, spatial)) {
    const int64_t last = y.size(m.axis) - 1;
    const auto mirrored = [&](int64_t start, int64_t count) {
      return reverse(slice_axis(y, m.axis, start, start + count), {m.axis});
    };
    const auto copies = [&](int64_t index, int64_t count) {
      return broadcast_to(slice_axis(y, m.axis, index, index + 1), y.shape().with(m.axis, count));
    };
    const Values parts = edge == Edge::reflect ? Values{mirrored(1, m.added_before()), y,
                                                        mirrored(last - m.added_after(), m.added_after())}
                                               : Values{copies(0, m.added_before()), y, copies(last, m.added_after())};
    y = pad_axis(concatenate(parts, m.axis), 0, m.axis, m.before - m.added_before(), m.after - m.added_after());
  }
  return y;
}

template <Edge edge, int64_t spatial>
Value pad_edges_backward(const Value& grad, const Type& x, const Dims& padding) {
  const std::vector<Margins> all = checked_margins(edge, x, padding, spatial);
  Type result = x;
  for (const Margins& m : all) result.shape[m.axis] += m.before + m.after;
  check_gradient(grad, result);
  Value g = widen(grad);
  for (const Margins& m : all) {
    const int64_t size = x.shape[m.axis];
    const Value whole = pad_axis(g, 0, m.axis, m.added_before() - m.before, m.added_after() - m.after);
    const auto folded = [&](int64_t start, int64_t count, bool at_start) {
      const Value margin = slice_axis(whole, m.axis, start, start + count);
      const Value part = edge == Edge::reflect ? reverse(margin, {m.axis}) : sum(margin, {m.axis}, keep_dims);
      const int64_t near = edge == Edge::reflect ? 1 : 0;
      const int64_t far = size - near - part.size(m.axis);
      return pad_axis(part, 0, m.axis, at_start ? near : far, at_start ? far : near);
    };
    g = slice_axis(whole, m.axis, m.added_before(), m.added_before() + size);
    if (m.before > 0) g = g + folded(0, m.before, true);
    if (m.after > 0) g = g + folded(m.added_before() + size, m.after, false);
  }
  return g.to(x.dtype);
}

template <Edge edge, int64_t spatial>
struct EdgePadding {
  explicit EdgePadding(std::string_view name)
      : forward(name, pad_edges<edge, spatial>, Strides::like_image),
        backward(text(name, "_backward"), pad_edges_backward<edge, spatial>, Strides::like_any_image) {}

  Lowering forward;
  Lowering backward;
};

const EdgePadding<Edge::reflect, 1> reflection_pad1d{"reflection_pad1d"};
const EdgePadding<Edge::reflect, 2> reflection_pad2d{"reflection_pad2d"};
const EdgePadding<Edge::reflect, 3> reflection_pad3d{"reflection_pad3d"};
const EdgePadding<Edge::replicate, 1> replication_pad1d{"replication_pad1d"};
const EdgePadding<Edge::replicate, 2> replication_pad2d{"replication_pad2d"};
const EdgePadding<Edge::replicate, 3> replication_pad3d{"replication_pad3d"};

}  // namespace
}  // namespace systolic::ops
