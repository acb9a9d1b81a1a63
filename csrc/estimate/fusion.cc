#include "estimate/fusion.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "estimate/layout.h"
#include "ir/attributes.h"

namespace systolic::estimate {
namespace {

constexpr size_t kNoKernel = SIZE_MAX;
constexpr size_t kManyKernels = SIZE_MAX - 1;
constexpr int64_t kSlightRatio = 16;

// It can be computed inside whatever reads it.
bool is_fusible(Op op) {
  return is_elementwise(op) || (moves_data(op) && op != Op::gather && op != Op::dynamic_update_slice);
}

bool is_reduction(Op op) { return op == Op::reduce || op == Op::reduce_many; }

// Whether that operand can be computed inside the op's kernel.
bool absorbs(Op op, size_t operand) {
  if (op == Op::dynamic_update_slice) return operand > 0;
  return is_fusible(op) || is_product(op) || is_reduction(op) || op == Op::reduce_window ||
         op == Op::reduce_window_many;
}

class Fuser {
 public:
  explicit Fuser(const Dataflow& flow)
      : flow_(flow), steps_(flow.steps), is_stored_(steps_.size()), visits_(steps_.size(), kNoKernel) {}

  Fused run() {
    find_arrays();
    choose_what_is_stored();
    for (size_t i = flow_.input_count; i < steps_.size(); ++i) {
      const Op op = steps_[i].op;
      if (arrays_[i] == i && is_stored_[i] && op != Op::result && op != Op::barrier) kernels_.push_back(kernel_of(i));
    }
    return {std::move(kernels_), std::move(arrays_)};
  }

 private:
  void find_arrays() {
    arrays_.resize(steps_.size());
    std::iota(arrays_.begin(), arrays_.end(), 0);
    std::vector<int> uses(steps_.size());
    for (const Step& step : steps_) {
      for (const size_t operand : step.operands) ++uses[operand];
    }
    for (const size_t output : flow_.outputs) ++uses[output];
    for (size_t i = 0; i < steps_.size(); ++i) {
      const Step& step = steps_[i];
      if (step.operands.empty()) continue;
      const size_t first = step.operands[0];
      if (step.op == Op::reshape || step.op == Op::bitcast || step.op == Op::constraint) arrays_[i] = arrays_[first];
      if (step.op == Op::result && steps_[first].op == Op::barrier)
        arrays_[i] = arrays_[steps_[first].operands[i - first - 1]];
      // A product's sums are rounded as they leave the matrix unit.
      if (step.op == Op::convert && is_product(steps_[first].op) && uses[first] == 1)
        rounded_products_.insert({first, i});
    }
  }

  // By step: whether computing it anew reads no more than fetching it would.
  std::vector<bool> cheap_steps() const {
    std::vector<bool> is_cheap(steps_.size());
    // What would be read for each. A row's statistics and a bias are as good as free, and are left out.
    std::vector<std::set<size_t>> sources(steps_.size());
    for (size_t i = 0; i < steps_.size(); ++i) {
      const Step& step = steps_[i];
      std::set<size_t> all;
      for (const size_t operand : step.operands)
        all.insert(sources[arrays_[operand]].begin(), sources[arrays_[operand]].end());
      std::erase_if(all,
                    [&](size_t source) { return steps_[source].type.bytes() * kSlightRatio <= step.type.bytes(); });
      int64_t bytes = 0;
      for (const size_t source : all) bytes += steps_[source].type.bytes();
      const bool is_window = step.op == Op::slice || step.op == Op::dynamic_slice;
      is_cheap[i] = is_fusible(step.op) && (is_window || bytes <= step.type.bytes());
      sources[i] = is_cheap[i] && !is_window ? std::move(all) : std::set{i};
    }
    return is_cheap;
  }

  // A value that several kernels read is computed anew in each, if that is cheap. So is one that a product reads, since
  // that reads its operands many times.
  void choose_what_is_stored() {
    const std::vector<bool> is_cheap = cheap_steps();
    for (const size_t output : flow_.outputs) is_stored_[arrays_[output]] = true;
    for (const auto& [_, rounded] : rounded_products_) is_stored_[rounded] = true;
    std::vector<size_t> readers(steps_.size(), kNoKernel);
    for (size_t i = steps_.size(); i-- > 0;) {
      const Step& step = steps_[i];
      if (arrays_[i] != i) continue;
      const bool is_repeated =
          readers[i] == kManyKernels || (readers[i] != kNoKernel && is_product(steps_[readers[i]].op));
      if (!rounded_products_.contains(i) && (!is_fusible(step.op) || (is_repeated && !is_cheap[i])))
        is_stored_[i] = true;
      const size_t kernel = is_stored_[i] || rounded_products_.contains(i) ? i : readers[i];
      for (size_t k = 0; k < step.operands.size(); ++k) {
        const size_t operand = arrays_[step.operands[k]];
        if (!absorbs(step.op, k)) is_stored_[operand] = true;
        readers[operand] = readers[operand] == kNoKernel || readers[operand] == kernel ? kernel : kManyKernels;
      }
    }
  }

  // The elements of an operand that a step reads.
  int64_t elements_read(const Step& step, size_t operand) const {
    const auto all_of = [&](size_t k) { return steps_[step.operands[k]].type.numel(); };
    if (operand > 0) return all_of(operand);
    if (step.op == Op::slice || step.op == Op::dynamic_slice || step.op == Op::gather) return step.type.numel();
    if (step.op == Op::dynamic_update_slice) return 0;
    return all_of(step.op == Op::scatter ? 2 : 0);
  }

  int64_t bytes_of(size_t array, int64_t elements) const {
    const Type& type = steps_[array].type;
    return elements >= type.numel() ? padded_bytes(type) : elements * byte_width(type.dtype);
  }

  Kernel kernel_of(size_t root) {
    Kernel kernel{root};
    std::map<size_t, int64_t> elements;
    for (std::vector<size_t> members{root}; !members.empty();) {
      const size_t member = members.back();
      const Step& step = steps_[member];
      members.pop_back();
      kernel.flops += other_flops(flow_, step);
      if (is_product(step.op)) std::tie(kernel.step, kernel.product) = std::pair(member, product_of(flow_, step));
      for (size_t k = 0; k < step.operands.size(); ++k) {
        const size_t operand = arrays_[step.operands[k]];
        if (is_stored_[operand]) {
          elements[operand] += elements_read(step, k);
        } else if (std::exchange(visits_[operand], root) != root) {
          members.push_back(operand);
        }
      }
    }
    for (const auto& [array, count] : elements) kernel.reads.push_back({array, bytes_of(array, count)});
    add_writes(kernel, root);
    return kernel;
  }

  void add_writes(Kernel& kernel, size_t root) const {
    const Step& step = steps_[root];
    const auto operand = [&](size_t k) { return arrays_[step.operands[k]]; };
    if (is_reduction(step.op)) kernel.extent = steps_[step.operands[0]].type.numel();
    if (has_many_results(step.op)) {
      for (size_t i = root + 1; i < steps_.size() && steps_[i].op == Op::result; ++i) {
        kernel.writes.push_back({i, padded_bytes(steps_[i].type)});
        const bool keeps_its_place = step.op == Op::while_loop || step.op == Op::sort || step.exchange;
        if (keeps_its_place) kernel.overwrites.emplace_back(i, operand(i - root - 1));
      }
    } else if (step.op == Op::dynamic_update_slice || step.op == Op::scatter) {
      kernel.writes = {{root, bytes_of(root, steps_[step.operands[step.op == Op::scatter ? 2 : 1]].type.numel())}};
      kernel.overwrites = {{root, operand(0)}};
    } else {
      kernel.writes = {{root, padded_bytes(step.type)}};
      if (is_fusible(step.op) || is_product(step.op)) kernel.extent = step.type.numel();
      if (!is_elementwise(step.op) || kernel.product) return;
      for (const Access& read : kernel.reads) {
        if (steps_[read.array].type.numel() == kernel.extent) kernel.overwrites.emplace_back(root, read.array);
      }
    }
  }

  const Dataflow& flow_;
  const std::vector<Step>& steps_;
  std::vector<size_t> arrays_;
  std::vector<bool> is_stored_;
  // Each with the conversion that follows it.
  std::map<size_t, size_t> rounded_products_;
  // By step: the last kernel that took it in.
  std::vector<size_t> visits_;
  std::vector<Kernel> kernels_;
};

bool has(const std::vector<Access>& accesses, size_t array) {
  return std::ranges::count(accesses, array, &Access::array) > 0;
}

bool can_join(const Kernel& first, const Kernel& second, const Dataflow& flow) {
  if (first.extent == 0 || first.extent != second.extent || second.product) return false;
  bool shares_an_array = false;
  for (const Access& read : second.reads) {
    const bool is_whole = flow.steps[read.array].type.numel() == first.extent;
    // A sum is not known until the loop ends.
    if (!is_whole && has(first.writes, read.array)) return false;
    shares_an_array |= is_whole && (has(first.writes, read.array) || has(first.reads, read.array));
  }
  return shares_an_array;
}

}  // namespace

Fused fused(const Dataflow& flow) { return Fuser(flow).run(); }

void join_neighbours(Fused& fused, const Dataflow& flow) {
  std::vector<Kernel> joined;
  std::vector<bool> is_read(flow.steps.size());
  for (Kernel& kernel : fused.kernels) {
    if (joined.empty() || !can_join(joined.back(), kernel, flow)) {
      joined.push_back(std::move(kernel));
      continue;
    }
    Kernel& both = joined.back();
    for (const Access& read : kernel.reads) {
      if (!has(both.writes, read.array) && !has(both.reads, read.array)) both.reads.push_back(read);
    }
    both.writes.insert(both.writes.end(), kernel.writes.begin(), kernel.writes.end());
    both.overwrites.insert(both.overwrites.end(), kernel.overwrites.begin(), kernel.overwrites.end());
    both.flops += kernel.flops;
  }
  for (const size_t output : flow.outputs) is_read[fused.arrays[output]] = true;
  for (const Kernel& kernel : joined) {
    for (const Access& read : kernel.reads) is_read[read.array] = true;
  }
  for (Kernel& kernel : joined) {
    if (kernel.extent != 0) std::erase_if(kernel.writes, [&](const Access& write) { return !is_read[write.array]; });
  }
  fused.kernels = std::move(joined);
}

}  // namespace systolic::estimate
