#include "passes/tuning/in_place_writes.h"

#include <algorithm>
#include <deque>
#include <set>
#include <unordered_set>

#include "ir/attributes.h"
#include "ir/control.h"
#include "ir/replay.h"
#include "passes/tuning/rewrite.h"

namespace systolic::tuning {
namespace {

// An update that depends on more instructions than this is taken to read its target.
constexpr size_t kLongestSearch = 2048;

bool is_write(Op op) { return op == Op::dynamic_update_slice || op == Op::scatter; }

// The writes of a program, or of one of its loops or branches. XLA can inline those, so an argument is followed out.
class Writes {
 public:
  // `arguments` are positions in `outer`, by parameter. The first `carried` are a loop's state.
  explicit Writes(std::shared_ptr<const Program> program, const Writes* outer = nullptr, const Dims& arguments = {},
                  size_t carried = 0)
      : program_(std::move(program)), all_(program_->instructions()), outer_(outer), facts_(all_.size()) {
    size_t parameter = 0;
    for (int64_t i = 0; i < std::ssize(all_); ++i) {
      const bool keeps_memory = all_[i].op == Op::reshape || all_[i].op == Op::transpose ||
                                all_[i].op == Op::constraint || is_partial_write(all_[i]);
      facts_[i].base = keeps_memory ? facts_[all_[i].inputs[0]].base : i;
      if (all_[i].op != Op::parameter || outer == nullptr) continue;
      facts_[i].argument = arguments[parameter];
      facts_[i].is_carried = parameter++ < carried;
    }
    for (int64_t i = std::ssize(all_) - 1; i >= 0; --i) {
      const Op op = all_[i].op;
      // An elementwise op may turn out to do nothing, as a product with 1 does.
      const bool may_pass_on = moves_data(op) || is_elementwise(op) || op == Op::scatter;
      if (op != Op::add && !(may_pass_on && facts_[i].may_be_added)) continue;
      for (const int64_t input : all_[i].inputs) facts_[input].may_be_added = true;
    }
  }

  std::shared_ptr<const Program> with_barriers() const {
    // A position, and one of its inputs.
    std::set<std::pair<int64_t, size_t>> finished;
    std::deque<std::shared_ptr<const Program>> functions;
    bool has_new_function = false;
    for (const int64_t position : program_->recorded_order()) {
      for (const size_t input : overlapping_inputs(position)) finished.emplace(position, input);
      for (size_t i = 0; i < all_[position].functions.size(); ++i)
        has_new_function |= functions.emplace_back(function_of(all_[position], i)) != all_[position].functions[i];
    }
    if (finished.empty() && !has_new_function) return program_;

    ReplayHooks hooks;
    hooks.on_function = [&](Op, const std::shared_ptr<const Program>&) {
      std::shared_ptr<const Program> next = std::move(functions.front());
      functions.pop_front();
      return next;
    };
    const auto finish_inputs = [&](int64_t position, const Value& node) {
      if (!is_write(node.op())) return node;
      Values inputs;
      for (Node* input : node.node()->inputs)
        inputs.push_back(finished.contains({position, inputs.size()}) ? barrier({Value(input)})[0] : Value(input));
      return with_inputs(node, inputs);
    };
    return rebuilt(*program_, hooks, finish_inputs);
  }

 private:
  static constexpr int64_t kNone = -1;

  struct Facts {
    // The first value of those that share its memory.
    int64_t base = kNone;
    // For a parameter, its position in the outer program.
    int64_t argument = kNone;
    bool is_carried = false;
    bool may_be_added = false;
  };

  // The memory that a write goes to.
  struct Target {
    const Type& type;
    // The parameter that owns it. A computed target has none, and XLA may find that any value of its size is the same.
    int64_t parameter;
  };

  // A value that XLA may compute inside the write.
  struct Reach {
    int64_t position;
    bool is_behind_product;
    // Whether each of its elements goes only into the update's element with the same flat index.
    bool is_aligned;
  };

  // XLA replaces a scatter of a whole array by the update.
  bool is_partial_write(const Instruction& one) const {
    return one.op == Op::dynamic_update_slice ||
           (one.op == Op::scatter && (all_[one.inputs[2]].type.numel() != one.type.numel() || has_many_places(one)));
  }

  bool has_many_places(const Instruction& scatter) const {
    return all_[scatter.inputs[1]].type.numel() > scatter.type.rank();
  }

  // Whether it is one number throughout. Each fusion makes its own, so it has no memory to share.
  bool is_fill(int64_t position) const {
    return all_[position].op == Op::broadcast && all_[all_[position].inputs[0]].type.rank() == 0;
  }

  Target target_at(int64_t position) const {
    const int64_t base = facts_[position].base;
    return {all_[position].type, all_[base].op == Op::parameter ? base : kNone};
  }

  std::shared_ptr<const Program> function_of(const Instruction& one, size_t index) const {
    if (one.op != Op::while_loop && one.op != Op::branch) return one.functions[index];
    const auto operands = static_cast<size_t>(one.as<attributes::Control>().operand_count);
    // A branch's first operand is its index.
    const Dims passed(one.inputs.first(operands).subspan(one.op == Op::branch ? 1 : 0));
    const auto capture_count = [&](size_t i) { return one.functions[i]->input_count() - passed.size(); };
    size_t first_capture = operands;
    for (size_t i = 0; i < index; ++i) first_capture += capture_count(i);
    const Dims arguments = passed + Dims(one.inputs.subspan(first_capture, capture_count(index)));
    return Writes(one.functions[index], this, arguments, one.op == Op::while_loop ? operands : 0).with_barriers();
  }

  std::vector<size_t> overlapping_inputs(int64_t position) const {
    const Instruction& write = all_[position];
    if (!is_write(write.op)) return {};
    const bool is_scatter = write.op == Op::scatter;
    const bool is_into_fill = is_fill(write.inputs[0]);
    // XLA turns y + write(zeros, update) into a write to y, and y + scatter_add(x, update) into one to x + y.
    const bool may_move = facts_[position].may_be_added && (is_scatter || is_into_fill);
    if (is_into_fill && !may_move) return {};
    const Target target = may_move ? Target{write.type, kNone} : target_at(write.inputs[0]);
    std::vector<size_t> overlapping;
    // A scatter's indices are data too.
    for (size_t input = 1; input <= (is_scatter ? 2U : 1U); ++input) {
      if (may_read(write.inputs[input], target, is_scatter || may_move ? nullptr : &write))
        overlapping.push_back(input);
    }
    return overlapping;
  }

  // Whether a fusion that computes `value` could read the target. Reading what `write` replaces does not count.
  bool may_read(int64_t value, const Target& target, const Instruction* write) const {
    std::vector<Reach> unvisited{{value, false, write != nullptr}};
    std::unordered_set<int64_t> visited;
    while (!unvisited.empty()) {
      const auto [position, is_behind_product, is_aligned] = unvisited.back();
      unvisited.pop_back();
      if (!visited.insert(4 * position + (is_behind_product ? 2 : 0) + (is_aligned ? 1 : 0)).second) continue;
      const Instruction& one = all_[position];
      if (is_aligned && is_replaced_by(one, *write)) continue;
      if (visited.size() > kLongestSearch || may_be(position, target)) return true;
      // A TPU fuses a matmul with its operands and its readers, but a fusion holds only one.
      const bool is_product = one.op == Op::dot && sums_terms(one);
      if (is_product && is_behind_product) continue;
      for (const int64_t input : one.inputs) {
        const bool keeps_order =
            (is_elementwise(one.op) || one.op == Op::reshape) && all_[input].type.numel() == one.type.numel();
        unvisited.push_back({input, is_behind_product || is_product, is_aligned && keeps_order});
      }
    }
    return false;
  }

  bool sums_terms(const Instruction& dot) const {
    return product(pick(all_[dot.inputs[0]].type.shape, dot.as<attributes::Dot>().axes.a_contracting)) > 1;
  }

  // Whether the value may be in the target's memory, or, for an argument, be read from there.
  bool may_be(int64_t position, const Target& target) const {
    const Type& type = all_[position].type;
    const bool is_same_size = type.numel() == target.type.numel() || type.bytes() == target.type.bytes();
    if (target.parameter == kNone ? is_same_size && !is_fill(position) : position == target.parameter) return true;
    const Facts& facts = facts_[position];
    if (facts.argument == kNone) return false;
    if (target.parameter == kNone) return outer_->may_read(facts.argument, target, nullptr);
    const Facts& owner = facts_[target.parameter];
    // XLA merges parts of a loop's state that start alike and change alike.
    if (facts.is_carried && owner.is_carried && type == all_[target.parameter].type) return true;
    return !outer_->is_fill(owner.argument) &&
           outer_->may_read(facts.argument, outer_->target_at(owner.argument), nullptr);
  }

  // Whether it is exactly the part of the target that the write replaces.
  bool is_replaced_by(const Instruction& read, const Instruction& write) const {
    const auto are_same = [&](int64_t a, int64_t b) { return is_same_index(a, b); };
    return read.op == Op::dynamic_slice && read.inputs[0] == write.inputs[0] &&
           read.type == all_[write.inputs[1]].type &&
           std::ranges::equal(read.inputs.subspan(1), write.inputs.subspan(2), are_same);
  }

  // Each slice makes its own zeros and conversions.
  bool is_same_index(int64_t a, int64_t b) const {
    if (a == b) return true;
    if (all_[a].op != all_[b].op || all_[a].type != all_[b].type) return false;
    if (all_[a].op == Op::constant) return std::ranges::equal(all_[a].attributes, all_[b].attributes);
    return all_[a].op == Op::convert && is_same_index(all_[a].inputs[0], all_[b].inputs[0]);
  }

  std::shared_ptr<const Program> program_;
  std::vector<Instruction> all_;
  const Writes* outer_;
  // By position.
  std::vector<Facts> facts_;
};

}  // namespace

std::shared_ptr<const Program> with_overlapping_updates_finished(const std::shared_ptr<const Program>& program) {
  return Writes(program).with_barriers();
}

}  // namespace systolic::tuning
