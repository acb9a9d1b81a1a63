#include "estimate/propagation.h"

#include <algorithm>
#include <unordered_set>

#include "estimate/factors.h"
#include "ir/attributes.h"

namespace systolic::estimate {
namespace {

// The arrays of one op, largest first, each with its factors.
struct Link {
  std::vector<std::pair<const Step*, Dims>> arrays;
  bool passes_values_on;
};

enum class Stage : uint8_t { passing_ops, products, broadcasts };

class Propagation {
 public:
  explicit Propagation(const Mesh& mesh) : mesh_(mesh) {}

  void add(const Dataflow& flow) {
    for (const Step& step : flow.steps) splits_[&step].resize(step.type.rank());
    for (size_t i = flow.input_count; i < flow.steps.size(); ++i) {
      const Step& step = flow.steps[i];
      if (!step.bodies.empty()) {
        add_bodies(flow, i);
      } else if (step.op != Op::result) {
        add_op(flow, i);
      }
      if (step.op != Op::constraint) continue;
      const auto [mesh, sharding] = step.node.as<attributes::Constraint>();
      if (mesh == mesh_.number) fix(step, sharding);
    }
  }

  void fix(const Step& step, const Sharding& sharding) {
    if (fixed_.insert(&step).second) splits_[&step] = splits_of(sharding, step.type.rank());
  }

  std::unordered_map<const Step*, Splits> finish() && {
    for (const Stage stage : {Stage::passing_ops, Stage::products, Stage::broadcasts}) {
      for (bool has_changed = true; has_changed; std::ranges::reverse(links_)) {
        has_changed = false;
        for (const Link& link : links_)
          has_changed |= (stage != Stage::passing_ops || link.passes_values_on) && spread(link, stage);
      }
    }
    return std::move(splits_);
  }

 private:
  void add_op(const Dataflow& flow, size_t position) {
    const Step& step = flow.steps[position];
    const Factors factors = factors_of(flow, position);
    Link link{{}, is_elementwise(step.op) || (moves_data(step.op) && step.op != Op::gather)};
    for (size_t k = 0; k < factors.operands.size(); ++k)
      link.arrays.emplace_back(&flow.steps[step.operands[k]], factors.operands[k]);
    for (size_t k = 0; k < factors.results.size(); ++k)
      link.arrays.emplace_back(&flow.steps[has_many_results(step.op) ? position + 1 + k : position],
                               factors.results[k]);
    std::ranges::stable_sort(link.arrays, std::greater{}, [](const auto& array) { return array.first->type.numel(); });
    links_.push_back(std::move(link));
  }

  void add_bodies(const Dataflow& flow, size_t position) {
    const Step& step = flow.steps[position];
    const auto equate = [&](const Step& a, const Step& b) {
      links_.push_back({{{&a, range(a.type.rank())}, {&b, range(b.type.rank())}}, true});
    };
    for (size_t b = 0; b < step.bodies.size(); ++b) {
      const Dataflow& body = step.bodies[b];
      const std::vector<size_t> arguments = arguments_of(step, b);
      for (size_t i = 0; i < arguments.size(); ++i) equate(flow.steps[step.operands[arguments[i]]], body.steps[i]);
      add(body);
      if (step.op == Op::while_loop && b == 0) continue;
      for (size_t i = 0; i < body.outputs.size(); ++i) {
        equate(body.steps[body.outputs[i]], flow.steps[position + 1 + i]);
        if (step.op == Op::while_loop) equate(body.steps[body.outputs[i]], body.steps[i]);
      }
    }
  }

  bool spread(const Link& link, Stage stage) {
    bool has_changed = false;
    for (const auto& [source, source_factors] : link.arrays) {
      // A bias or a norm's weight has its say last.
      const bool is_broadcast = link.passes_values_on && source->type.numel() * 2 < link.arrays[0].first->type.numel();
      if (is_broadcast && stage != Stage::broadcasts) continue;
      for (size_t from = 0; from < source_factors.size(); ++from) {
        const Dims axes = splits_[source][from];
        if (source_factors[from] == kNoFactor || axes.empty()) continue;
        for (const auto& [target, factors] : link.arrays) {
          const size_t to = std::ranges::find(factors, source_factors[from]) - factors.begin();
          has_changed |= to < factors.size() && !fixed_.contains(target) && extend(*target, to, axes);
        }
      }
    }
    return has_changed;
  }

  // Splits a dimension further, by as many of `axes` as the array does not use yet.
  bool extend(const Step& step, size_t dimension, const Dims& axes) {
    Splits& splits = splits_[&step];
    Dims& own = splits[dimension];
    const size_t before = own.size();
    if (before >= axes.size() || own != axes.first(before)) return false;
    for (const int64_t axis : std::span(axes).subspan(before)) {
      const bool is_used = std::ranges::any_of(splits, [&](const Dims& some) { return some.contains(axis); });
      if (is_used || product(pick(mesh_.axes, own)) * mesh_.axes[axis] > step.type.shape[dimension]) break;
      own.push_back(axis);
    }
    return own.size() > before;
  }

  const Mesh& mesh_;
  std::vector<Link> links_;
  std::unordered_map<const Step*, Splits> splits_;
  std::unordered_set<const Step*> fixed_;
};

}  // namespace

Splits splits_of(const Sharding& sharding, int64_t rank) {
  Splits splits(rank);
  for (const auto& [dimension, axis] : sharding.splits) splits[dimension].push_back(axis);
  return splits;
}

std::unordered_map<const Step*, Splits> propagate(const Dataflow& flow, const Placement& placement,
                                                  const std::vector<Sharding>& outputs) {
  Propagation propagation(*placement.mesh);
  propagation.add(flow);
  for (size_t i = 0; i < flow.input_count; ++i) propagation.fix(flow.steps[i], placement.inputs[i]);
  for (size_t i = 0; i < outputs.size(); ++i) propagation.fix(flow.steps[flow.outputs[i]], outputs[i]);
  return std::move(propagation).finish();
}

}  // namespace systolic::estimate
