#include "estimate/device_share.h"

#include <algorithm>

#include "passes/partitioning/assignment.h"
#include "passes/partitioning/splits.h"

namespace systolic::estimate {
namespace {

class DeviceShare {
 public:
  DeviceShare(const Dataflow& whole, const Mesh& mesh)
      : whole_(whole),
        mesh_(mesh),
        part_{{}, whole.input_count, {}, whole.aliases},
        positions_(whole.steps.size()),
        readers_(whole.steps.size()) {
    for (const Step& step : whole.steps) {
      for (const size_t operand : step.operands) readers_[operand].push_back(&step);
    }
    for (const size_t output : whole.outputs) readers_[output].push_back(nullptr);
  }

  Dataflow run() && {
    for (size_t i = 0; i < whole_.steps.size(); ++i) {
      const Op op = whole_.steps[i].op;
      if (op != Op::result) op == Op::constraint ? add_resplit(i) : add_op(i);
    }
    for (const size_t output : whole_.outputs) part_.outputs.push_back(positions_[output]);
    return std::move(part_);
  }

 private:
  Type tile(const Step& step) const { return partitioning::tile_of(mesh_, step.type, step.splits); }

  size_t add(Step step) {
    part_.steps.push_back(std::move(step));
    return part_.steps.size() - 1;
  }

  size_t add_collective(Collective::Kind kind, const Dims& axes, size_t operand, const Type& result,
                        const OriginRef& origin) {
    const Exchange exchange{kind, partitioning::devices_along(mesh_, axes),
                            kind == Collective::Kind::all_gather ? result : part_.steps[operand].type};
    return add({Op::result, result, {add({Op::collective, {}, {operand}, {}, origin, {}, exchange})}, {}, origin});
  }

  void add_resplit(size_t position) {
    const Step& step = whole_.steps[position];
    const size_t value = positions_[step.operands[0]];
    const Dims lost = partitioning::displaced_axes(whole_.steps[step.operands[0]].splits, step.splits);
    const Type type = tile(step);
    if (lost.empty()) {
      positions_[position] = type == part_.steps[value].type ? value : add({Op::slice, type, {value}, {}, step.origin});
      return;
    }
    const bool grows = type.numel() > part_.steps[value].type.numel();
    const auto kind = grows ? Collective::Kind::all_gather : Collective::Kind::all_to_all;
    positions_[position] = add_collective(kind, lost, value, type, step.origin);
  }

  void add_op(size_t position) {
    const Step& step = whole_.steps[position];
    Step copy{step.op, tile(step), {}, step.node, step.origin};
    for (const size_t operand : step.operands) copy.operands.push_back(positions_[operand]);
    for (const Dataflow& body : step.bodies) copy.bodies.push_back(DeviceShare(body, mesh_).run());
    positions_[position] = add(std::move(copy));
    const std::vector<size_t> results = results_of(whole_, position);
    for (const size_t i : results) {
      const Step& result = whole_.steps[i];
      if (i != position)
        positions_[i] = add({Op::result, tile(result), {positions_[position]}, result.node, result.origin});
    }
    for (const size_t i : results) {
      if (!step.partial_axes.empty()) combine_parts(i, step.partial_axes);
    }
  }

  // A TPU's compiler makes one reduce-scatter of an all-reduce whose only reader keeps a slice of it.
  void combine_parts(size_t position, const Dims& axes) {
    const Step& step = whole_.steps[position];
    const Step* reader = readers_[position].size() == 1 ? readers_[position][0] : nullptr;
    const bool is_sliced =
        reader != nullptr && reader->op == Op::constraint &&
        partitioning::displaced_axes(step.splits, reader->splits).empty() &&
        std::ranges::any_of(partitioning::joined(reader->splits), [&](int64_t axis) { return axes.contains(axis); });
    positions_[position] = add_collective(is_sliced ? Collective::Kind::reduce_scatter : Collective::Kind::all_reduce,
                                          axes, positions_[position], tile(is_sliced ? *reader : step), step.origin);
  }

  const Dataflow& whole_;
  const Mesh& mesh_;
  Dataflow part_;
  // These two are by step of whole_. The first has the step of part_ with its value. A null reader is an output.
  std::vector<size_t> positions_;
  std::vector<std::vector<const Step*>> readers_;
};

}  // namespace

Dataflow share_of_one_device(const Program& program) {
  return DeviceShare(partitioning::with_splits_assigned(program), *program.placement()->mesh).run();
}

}  // namespace systolic::estimate
