#include "estimate/partitioning.h"

#include <algorithm>
#include <map>

#include "estimate/factors.h"
#include "estimate/propagation.h"

namespace systolic::estimate {
namespace {

using Kind = Collective::Kind;

Dims joined(const Splits& splits) {
  Dims axes;
  for (const Dims& some : splits) axes = axes + some;
  return axes;
}

Dims those_of(const Dims& axes, const std::function<bool(int64_t)>& wanted) {
  Dims kept;
  std::ranges::copy_if(axes, std::back_inserter(kept), wanted);
  return kept;
}

class Partitioner {
 public:
  Partitioner(const Dataflow& whole, const Mesh& mesh, const std::unordered_map<const Step*, Splits>& splits)
      : whole_(whole),
        mesh_(mesh),
        splits_(splits),
        part_{{}, whole.input_count, {}, whole.aliases},
        positions_(whole.steps.size()) {}

  Dataflow run() && {
    for (size_t i = 0; i < whole_.steps.size(); ++i) {
      if (whole_.steps[i].op != Op::result) whole_.steps[i].bodies.empty() ? add_op(i) : add_control(i);
    }
    for (const size_t output : whole_.outputs) part_.outputs.push_back(positions_[output]);
    return std::move(part_);
  }

 private:
  const Splits& splits_at(size_t position) const { return splits_.at(&whole_.steps[position]); }
  int64_t devices_along(const Dims& axes) const { return product(pick(mesh_.axes, axes)); }

  Type tile(size_t position, const Splits& splits) const {
    Type type = whole_.steps[position].type;
    for (size_t i = 0; i < splits.size(); ++i) type.shape[i] = ceil_div(type.shape[i], devices_along(splits[i]));
    return type;
  }

  size_t add(Step step) {
    part_.steps.push_back(std::move(step));
    return part_.steps.size() - 1;
  }

  size_t add_collective(Kind kind, const Dims& axes, size_t operand, const Type& result, const OriginRef& origin) {
    const Exchange exchange{kind, devices_along(axes), kind == Kind::all_gather ? result : part_.steps[operand].type};
    return add({Op::result, result, {add({Op::collective, {}, {operand}, {}, origin, {}, exchange})}, {}, origin});
  }

  // `value` holds the array of the step at `position`.
  size_t resplit(size_t value, size_t position, Splits from, const Splits& to, const OriginRef& origin) {
    Dims lost;
    for (size_t i = 0; i < from.size(); ++i) {
      lost = lost + those_of(from[i], [&](int64_t axis) { return !to[i].contains(axis); });
      from[i] = those_of(from[i], [&](int64_t axis) { return to[i].contains(axis); });
    }
    const Dims wanted = joined(to);
    const Dims gathered = those_of(lost, [&](int64_t axis) { return !wanted.contains(axis); });
    const Type type = tile(position, to);
    if (!gathered.empty()) return add_collective(Kind::all_gather, gathered, value, type, origin);
    if (!lost.empty()) return add_collective(Kind::all_to_all, lost, value, type, origin);
    return type == part_.steps[value].type ? value : add({Op::slice, type, {value}, {}, origin});
  }

  size_t operand_as(size_t position, const Splits& wanted, const OriginRef& origin) {
    auto& forms = forms_[position];
    const auto found = std::ranges::find(forms, wanted, &std::pair<Splits, size_t>::first);
    if (found != forms.end()) return found->second;
    return forms.emplace_back(wanted, resplit(positions_[position], position, splits_at(position), wanted, origin))
        .second;
  }

  void add_op(size_t position) {
    const Step& step = whole_.steps[position];
    const Factors factors = factors_of(whole_, position);
    const size_t first_result = has_many_results(step.op) ? position + 1 : position;
    std::map<int64_t, Dims> chosen;
    Dims used;
    const auto choose = [&](int64_t factor, const Dims& axes) {
      const Dims free = those_of(axes, [&](int64_t axis) { return step.op == Op::barrier || !used.contains(axis); });
      if (!free.empty() && chosen.try_emplace(factor, free).second) used = used + free;
    };
    // A sum over a dimension that all its operands split alike is left in parts, whatever the result's splits.
    const std::map<int64_t, std::vector<Dims>> summed = summed_splits(step, factors);
    for (const auto& [factor, all] : summed) {
      const bool is_in_all_operands = all.size() > 1 || step.op == Op::reduce;
      if (is_in_all_operands && std::ranges::count(all, all[0]) == std::ssize(all)) choose(factor, all[0]);
    }
    for (size_t k = 0; k < factors.results.size(); ++k) {
      for (size_t i = 0; i < factors.results[k].size(); ++i)
        choose(factors.results[k][i], splits_at(first_result + k)[i]);
    }
    Dims partial;
    for (const auto& [factor, all] : summed) {
      choose(factor, all[0]);
      partial = partial + chosen[factor];
    }
    const auto splits_by = [&](const Dims& some) {
      Splits splits;
      for (const int64_t factor : some) splits.push_back(chosen[factor]);
      return splits;
    };

    Step copy{step.op, step.type, {}, step.node, step.origin};
    for (size_t k = 0; k < step.operands.size(); ++k)
      copy.operands.push_back(operand_as(step.operands[k], splits_by(factors.operands[k]), step.origin));
    if (first_result == position) copy.type = tile(position, splits_by(factors.results[0]));
    positions_[position] = add(std::move(copy));
    for (size_t k = 0; first_result != position && k < factors.results.size(); ++k)
      add_result(position, k, splits_by(factors.results[k]));
    for (size_t k = 0; k < factors.results.size(); ++k)
      finish(first_result + k, splits_by(factors.results[k]), partial);
  }

  // How each operand splits each factor that is summed over.
  std::map<int64_t, std::vector<Dims>> summed_splits(const Step& step, const Factors& factors) const {
    std::map<int64_t, std::vector<Dims>> summed;
    const Dims kept = joined(factors.results);
    for (size_t k = 0; k < step.operands.size(); ++k) {
      for (size_t i = 0; i < factors.operands[k].size(); ++i) {
        const int64_t factor = factors.operands[k][i];
        if (factor != kNoFactor && !kept.contains(factor)) summed[factor].push_back(splits_at(step.operands[k])[i]);
      }
    }
    return summed;
  }

  void add_result(size_t maker, size_t index, const Splits& splits) {
    const Step& result = whole_.steps[maker + 1 + index];
    positions_[maker + 1 + index] =
        add({Op::result, tile(maker + 1 + index, splits), {positions_[maker]}, result.node, result.origin});
  }

  // Adds up a result's parts along `partial`, and leaves it split as its readers expect.
  void finish(size_t position, const Splits& computed, const Dims& partial) {
    const Splits& wanted = splits_at(position);
    const OriginRef& origin = whole_.steps[position].origin;
    size_t& value = positions_[position];
    if (partial.empty()) {
      value = resplit(value, position, computed, wanted, origin);
    } else {
      const bool shrinks = tile(position, wanted).numel() < part_.steps[value].type.numel();
      value = add_collective(shrinks ? Kind::reduce_scatter : Kind::all_reduce, partial, value, tile(position, wanted),
                             origin);
    }
  }

  void add_control(size_t position) {
    const Step& step = whole_.steps[position];
    Step copy{step.op, step.type, {}, step.node, step.origin};
    for (const size_t operand : step.operands) copy.operands.push_back(positions_[operand]);
    for (const Dataflow& body : step.bodies) copy.bodies.push_back(Partitioner(body, mesh_, splits_).run());
    positions_[position] = add(std::move(copy));
    for (size_t k = 0; k < step.bodies.back().outputs.size(); ++k) add_result(position, k, splits_at(position + 1 + k));
  }

  const Dataflow& whole_;
  const Mesh& mesh_;
  const std::unordered_map<const Step*, Splits>& splits_;
  Dataflow part_;
  // By step of whole_: the step of part_ that has its value, and those that have it split in other ways.
  std::vector<size_t> positions_;
  std::map<size_t, std::vector<std::pair<Splits, size_t>>> forms_;
};

}  // namespace

Dataflow partitioned(const Dataflow& flow, const Placement& placement, const std::vector<Sharding>& outputs) {
  const auto splits = propagate(flow, placement, outputs);
  return Partitioner(flow, *placement.mesh, splits).run();
}

}  // namespace systolic::estimate
