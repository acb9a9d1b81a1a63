#include "passes/partitioning/merged_dimensions.h"

#include <algorithm>

#include "ir/attributes.h"
#include "ir/control.h"
#include "ir/structure.h"
#include "passes/partitioning/splits.h"
#include "passes/tuning/rewrite.h"

namespace systolic::partitioning {
namespace {

// For each dimension of an array, the sizes of the dimensions that it is taken apart into.
using Parts = std::vector<Dims>;

Parts undivided(const Dims& shape) {
  Parts parts;
  for (const int64_t size : shape) parts.push_back({size});
  return parts;
}

// Where the dimensions of `from` end within those of `to`.
Parts parts_in_reshape(const Dims& from, const Dims& to) {
  Parts parts(to.size());
  for (size_t i = 0; i < to.size(); ++i) {
    int64_t start = product(to.first(i));
    const int64_t end = start * to[i];
    for (size_t count = 1; count < from.size(); ++count) {
      const int64_t cut = product(from.first(count));
      if (start < cut && cut < end && cut % start == 0 && end % cut == 0)
        parts[i].push_back(cut / std::exchange(start, cut));
    }
    parts[i].push_back(end / start);
  }
  return parts;
}

// What `axes` become when their array is taken apart.
Dims axes_among(const Parts& parts, const Dims& axes) {
  Dims result;
  for (const int64_t axis : axes) {
    const int64_t first = std::ssize(joined({parts.begin(), parts.begin() + axis}));
    result.append(range(first, first + std::ssize(parts[axis])));
  }
  return result;
}

Value taken_apart(const Value& x, const Parts& parts) { return reshape(x, joined(parts)); }

class MergeMover {
 public:
  explicit MergeMover(const Merges& merges) : merges_(&merges) {}

  Value operator()(const Value& node) const {
    // This folds two reshapes into one.
    if (node.op() == Op::reshape) return reshape(node.input(0), node.shape());
    const bool is_of_barrier = node.op() == Op::result && node.input(0).op() == Op::barrier;
    const Value reader = is_of_barrier ? node.input(0) : node;
    const auto is_merged = [&](Node* input) { return parts_of(Value(input)).second; };
    if (std::ranges::none_of(reader.node()->inputs, is_merged)) return node;
    const Value unmerged = on_parts(reader);
    return unmerged.defined() ? reshape(unmerged, node.shape()) : node;
  }

 private:
  // And whether any dimension has several.
  std::pair<Parts, bool> parts_of(const Value& x) const {
    std::pair result{undivided(x.shape()), false};
    if (x.op() != Op::reshape) return result;
    for (size_t i = 0; const Dims& sizes : parts_in_reshape(x.input(0).shape(), x.shape())) {
      if (std::ranges::count(*merges_, sizes) > 0) std::tie(result.first[i], result.second) = std::pair{sizes, true};
      ++i;
    }
    return result;
  }

  // The op's result in any shape, or else undefined.
  Value on_parts(const Value& node) const {
    if (is_elementwise(node.op())) return elementwise(node);
    if (node.op() == Op::dot) return product_of_parts(node);
    const Parts parts = parts_of(node.input(0)).first;
    const Value x = taken_apart(node.input(0), parts);
    switch (node.op()) {
      case Op::barrier: return node.node()->inputs.size() == 1 ? barrier({x})[0] : Value();
      case Op::transpose: return transpose(x, axes_among(parts, node.as<attributes::Axes>().axes));
      case Op::reduce: {
        const auto [combiner, axes] = node.as<attributes::Reduce>();
        return reduce(combiner, x, axes_among(parts, axes));
      }
      case Op::broadcast: {
        const Dims axes = node.as<attributes::Axes>().axes;
        Parts wide = undivided(node.shape());
        for (size_t i = 0; i < axes.size(); ++i) {
          if (parts[i].size() > 1) wide[axes[i]] = parts[i];
        }
        return broadcast_in_dim(x, joined(wide), axes_among(wide, axes));
      }
      default: return {};
    }
  }

  Value elementwise(const Value& node) const {
    Parts parts = undivided(node.shape());
    for (Node* input : node.node()->inputs) {
      for (size_t i = parts.size() - input->type.shape.size(); const Dims& sizes : parts_of(Value(input)).first) {
        if (parts[i].size() < sizes.size()) parts[i] = sizes;
        ++i;
      }
    }
    Values inputs;
    for (Node* input : node.node()->inputs) {
      Parts own(parts.end() - input->type.rank(), parts.end());
      for (size_t i = 0; i < own.size(); ++i) {
        if (input->type.shape[i] == 1) std::ranges::fill(own[i], 1);
      }
      inputs.push_back(taken_apart(Value(input), own));
    }
    return make_node(node.op(), {node.dtype(), joined(parts)}, inputs, node.node()->attributes);
  }

  Value product_of_parts(const Value& node) const {
    const auto [axes, precision] = node.as<attributes::Dot>();
    Parts a = parts_of(node.input(0)).first;
    Parts b = parts_of(node.input(1)).first;
    const Dims a_shared = axes.a_contracting + axes.a_batch;
    const Dims b_shared = axes.b_contracting + axes.b_batch;
    for (size_t i = 0; i < a_shared.size(); ++i) {
      Dims& of_a = a[a_shared[i]];
      Dims& of_b = b[b_shared[i]];
      of_a.size() < of_b.size() ? of_a = of_b : of_b = of_a;
    }
    return dot(taken_apart(node.input(0), a), taken_apart(node.input(1), b),
               {axes_among(a, axes.a_contracting), axes_among(b, axes.b_contracting), axes_among(a, axes.a_batch),
                axes_among(b, axes.b_batch)},
               precision, node.dtype());
  }

  const Merges* merges_;
};

void add_merges(const Dataflow& wished, const Mesh& mesh, Merges& merges) {
  for (const Step& step : wished.steps) {
    for (const Dataflow& body : step.bodies) add_merges(body, mesh, merges);
    if (step.op != Op::reshape) continue;
    const Step& operand = wished.steps[step.operands[0]];
    const Dims& from = operand.type.shape;
    const Dims& to = step.type.shape;
    const size_t kept = joined(reshaped(mesh, operand.splits, from, to)).size();
    if (kept == joined(operand.splits).size()) continue;
    for (size_t i = 0; const Dims& sizes : parts_in_reshape(from, to)) {
      const Dims finer = to.first(i) + sizes + to.from(i + 1);
      const bool keeps_more = joined(reshaped(mesh, operand.splits, from, finer)).size() > kept;
      if (keeps_more && std::ranges::count(merges, sizes) == 0) merges.push_back(sizes);
      ++i;
    }
  }
}

}  // namespace

Merges merges_of_split_dimensions(const Dataflow& wished, const Mesh& mesh) {
  Merges merges;
  add_merges(wished, mesh, merges);
  return merges;
}

std::shared_ptr<const Program> with_merges_put_off(const Program& program, const Merges& merges) {
  return tuning::rewrite(program, [&](tuning::Region) { return MergeMover(merges); });
}

}  // namespace systolic::partitioning
