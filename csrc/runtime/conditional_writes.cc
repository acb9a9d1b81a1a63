#include "runtime/conditional_writes.h"

#include <algorithm>
#include <ranges>

#include "ir/elementwise.h"
#include "ir/replay.h"
#include "ir/structure.h"
#include "runtime/array.h"

namespace systolic::runtime {
namespace {

using cuts::kNever;

bool is_partial_write(Op op) { return op == Op::dynamic_update_slice || op == Op::scatter; }
bool keeps_elements(Op op) { return op == Op::reshape || op == Op::constraint; }

Value without_reshapes(Value x) {
  while (keeps_elements(x.op())) x = x.input(0);
  return x;
}

Value both(const Value& a, const Value& b) { return !a.defined() ? b : !b.defined() ? a : a & b; }

Value as_conditional(Value write) {
  write.node()->is_conditional_write = true;
  write.node()->oldest_check = kept_input(*write.node()).oldest_check;
  return write;
}

// The nodes by which `after` differs from `before`, last first, if they only write parts of it.
std::optional<Values> partial_writes(const Value& after, const Value& before) {
  const Node* base = without_reshapes(before).node();
  Values chain;
  for (Value x = after; x.node() != base; x = x.input(0)) {
    const bool can_be_dropped = x.op() != Op::scatter || !is_unsigned(x.input(1).dtype());
    if (!(is_partial_write(x.op()) || keeps_elements(x.op())) || !can_be_dropped) return std::nullopt;
    chain.push_back(x);
  }
  return chain;
}

// Unless the condition holds, a scatter gets indices that it drops, and a slice is written back as it was.
Value with_condition(const Value& condition, const Value& write, const Value& target) {
  Values inputs;
  for (Node* input : write.node()->inputs) inputs.emplace_back(input);
  inputs[0] = target;
  if (write.op() == Op::scatter) inputs[1] = where(condition, inputs[1], -1);
  if (write.op() == Op::dynamic_update_slice) {
    const Values starts(inputs.begin() + 2, inputs.end());
    inputs[1] = where(condition, inputs[1], dynamic_slice(target, starts, inputs[1].shape()));
  }
  const Value again = make_node(write.op(), write.type(), inputs, write.node()->attributes);
  return is_partial_write(write.op()) ? as_conditional(again) : again;
}

// Whether the value is a number or an array, at most rearranged, that no program has computed between two serials.
bool is_copy_from_outside(const Value& value, uint64_t from, uint64_t to) {
  const Node* node = value.node();
  while (!node->inputs.empty() && (moves_data(node->op) || node->op == Op::convert))
    node = node->inputs[is_partial_write(node->op) ? 1 : 0];
  return node->inputs.empty() &&
         (node->op != Op::buffer || node->array->host || node->serial < from || node->serial >= to);
}

}  // namespace

Value written_if(const Value& condition, const Value& after, const Value& before) {
  if (const std::optional<Values> chain = partial_writes(after, before)) {
    Value result = without_reshapes(before);
    for (const Value& write : *chain | std::views::reverse) result = with_condition(condition, write, result);
    return result;
  }
  // A tensor that is updated several times keeps its first contents, and needs no select among the others.
  const bool is_repeated =
      before.op() == Op::select && before.node()->is_conditional_write && before.node()->inputs[0] == condition.node();
  Value kept = views::reinterpret(is_repeated ? before.input(2) : before, after.dtype());
  if (kept.numel() != after.numel()) kept = pad_axis(flatten(kept), 0, 0, 0, after.numel() - kept.numel());
  return as_conditional(
      make_node(Op::select, after.type(), std::array{condition, after, reshape(kept, after.shape())}));
}

const Node& kept_input(const Node& write) { return *write.inputs[write.op == Op::select ? 2 : 0]; }

Function with_conditional_writes(const Function& function, std::span<const TracedWrite> writes,
                                 std::span<const std::shared_ptr<const CheckSpec>> checks) {
  const Program& program = *function.program;
  const Values arguments = parameters_of(program.input_types());
  Values parameters = arguments;
  Value condition = parameters.emplace_back(make_node(Op::parameter, {DType::pred, {}}));
  std::multimap<int64_t, size_t> check_at;
  std::multimap<int64_t, const TracedWrite*> write_at;
  for (size_t i = 0; i < checks.size(); ++i) check_at.emplace(std::span(program.outputs()).last(checks.size())[i], i);
  for (const TracedWrite& write : writes) write_at.emplace(program.outputs()[write.output], &write);

  std::map<size_t, Value> written;
  Values outputs = replay(program, arguments, {}, [&](int64_t position, const Value& value) {
    for (auto [one, end] = check_at.equal_range(position); one != end; ++one) {
      condition = condition & (value <= constant(checks[one->second]->room(), DType::u64));
    }
    Value seen_later = value;
    for (auto [one, end] = write_at.equal_range(position); one != end; ++one) {
      const Value before = transpose(arguments[one->second->input], one->second->axes);
      const Value& after = written[one->second->output] = written_if(condition, value, before);
      // Later readers of a cache must see the same array, or XLA would keep two.
      if (partial_writes(value, before)) seen_later = after;
    }
    return seen_later;
  });
  for (auto& [output, value] : written) outputs[output] = std::move(value);
  return {program_of(parameters, outputs), {}, function.result_types};
}

void OpenChecks::add(const std::shared_ptr<Check>& check, bool is_assertion) {
  const uint64_t serial = check->worst_offset.node()->serial;
  const Value has_passed = check->worst_offset <= input(check->spec->room(), DType::u64);
  has_passed.node()->checks = std::make_shared<const NodeChecks>(Checks{check});
  unlaunched_.push_back({check, serial, has_passed});
  if (is_assertion) oldest_assertion_ = std::min(oldest_assertion_, serial);
  if (steps_.is_in_pass()) join_step(serial);
}

void OpenChecks::join_step(uint64_t oldest) {
  const cuts::TrainingStep* step = steps_.current();
  if (step == nullptr) return;
  // Without a forward pass to follow, every open check may be the step's.
  if (!step->has_forward) oldest = 0;
  const auto first =
      std::ranges::lower_bound(unlaunched_, std::min(oldest, oldest_assertion_), {}, &Unlaunched::serial);
  if (first != unlaunched_.end()) oldest_in_step_ = std::min(oldest_in_step_, first->serial);
}

Value OpenChecks::all_from(uint64_t oldest) {
  const size_t first = std::ranges::lower_bound(unlaunched_, oldest, {}, &Unlaunched::serial) - unlaunched_.begin();
  if (first == unlaunched_.size()) return earlier_in_step_;
  auto& [holds, end] = conjunctions_.try_emplace(first, Conjunction{earlier_in_step_, first}).first->second;
  for (; end < unlaunched_.size(); ++end) holds = both(holds, unlaunched_[end].has_passed);
  return holds;
}

Value OpenChecks::condition(uint64_t oldest) {
  if (steps_.is_in_pass()) join_step(oldest);
  return all_from(std::min({oldest, oldest_assertion_, oldest_in_step_}));
}

Value OpenChecks::filter_write(const DeviceStorage& storage, const Value& contents, cuts::OpIndex now,
                               uint64_t lasts_since) {
  const Node& node = *contents.node();
  if (steps_.is_in_pass() || storage.is_weight()) join_step(node.oldest_check);
  const Value& before = storage.contents();
  // A compiled graph has made its own writes conditional.
  if (!before.defined() || before.node() == &node || (node.op == Op::result && node.is_conditional_write))
    return contents;

  const auto first = std::ranges::lower_bound(unlaunched_, node.oldest_check, {}, &Unlaunched::serial);
  const bool is_fed = first != unlaunched_.end();
  const uint64_t oldest = std::min({is_fed ? first->serial : kNever, oldest_assertion_, oldest_in_step_});
  // What the updates write is state even if the forward pass made it, as a GradScaler makes its scale.
  const cuts::TrainingStep* step = steps_.current();
  const bool is_update =
      oldest_in_step_ != kNever && step != nullptr && step->backward_end != kNever && !steps_.is_in_pass();
  if (oldest == kNever || storage.birth() > std::max(oldest, is_update ? step->backward_start : 0)) return contents;
  // F.one_hot fills zeros and then scatters into them. That is a result, which must stay spoiled.
  if (is_fed && first->serial == oldest && first->check->recorded == now && storage.birth() > lasts_since)
    return contents;
  // After a step may come the next batch or a checkpoint, copied into a tensor. But gradients that were accumulated
  // are cleared by the step that applies them.
  const uint64_t step_start = step != nullptr ? step->id : kNever;
  const bool clears_gradient = step != nullptr && step->accumulates && is_fill(node) && !storage.is_weight() &&
                               before.node()->serial >= step_start;
  if (!is_fed && oldest_assertion_ == kNever && !clears_gradient &&
      is_copy_from_outside(contents, step_start, lasts_since))
    return contents;
  const Value holds = all_from(oldest);
  return holds.defined() ? written_if(holds, contents, before) : contents;
}

Value OpenChecks::filter_gradient(const DeviceStorage& storage) const {
  if (!previous_gradients_ || steps_.current() == nullptr || !storage.contents().defined()) return {};
  const auto& [step, from, to, are_sound, has_failed] = *previous_gradients_;
  const Value& gradient = storage.contents();
  if (storage.birth() <= from || storage.birth() > to || gradient.node()->serial >= steps_.current()->id) return {};
  return written_if(are_sound, gradient, zeros_like(gradient));
}

void OpenChecks::carry(cuts::OpIndex last) {
  const cuts::TrainingStep* step = steps_.current();
  conjunctions_.clear();
  if (step == nullptr) return;
  for (const auto& [check, serial, has_passed] : unlaunched_) {
    if (serial < oldest_in_step_ || check->recorded > std::min(last, step->last_op)) continue;
    earlier_in_step_ = both(earlier_in_step_, has_passed);
    doubts_.push_back({step->id, check});
  }
}

void OpenChecks::end_step() {
  const cuts::TrainingStep* step = steps_.current();
  previous_gradients_.reset();
  if (step == nullptr || oldest_in_step_ == kNever) return;
  carry(step->last_op);
  std::erase_if(unlaunched_, [&](const Unlaunched& one) { return one.check->recorded <= step->last_op; });
  if (unlaunched_.empty() || unlaunched_.front().serial > oldest_assertion_) oldest_assertion_ = kNever;
  if (!step->has_updated_weights && step->backward_end != kNever && earlier_in_step_.defined())
    previous_gradients_ = {step->id, step->backward_start, step->backward_end, earlier_in_step_};
  forget_step();
}

void OpenChecks::launch_up_to(cuts::OpIndex last) {
  carry(last);
  std::erase_if(unlaunched_, [&](const Unlaunched& one) { return one.check->recorded <= last; });
  if (unlaunched_.empty() || unlaunched_.front().serial > oldest_assertion_) oldest_assertion_ = kNever;
}

Taints OpenChecks::of_earlier_steps() const {
  Taints results;
  for (const auto& [step, check] : doubts_) {
    if (check->result && (steps_.current() == nullptr || step != steps_.current()->id))
      results.push_back(check->result->front());
  }
  return results;
}

bool OpenChecks::has_step_failed() const {
  return steps_.current() != nullptr && std::ranges::any_of(doubts_, [&](const Doubt& one) {
           const Taint* result = one.check->result ? &one.check->result->front() : nullptr;
           return one.step == steps_.current()->id && result != nullptr && result->outcome->is_settled() &&
                  result->outcome->check_failure(result->checks);
         });
}

std::vector<uint64_t> OpenChecks::take_failed_steps(bool keeps_conditions) {
  std::vector<uint64_t> failed;
  std::erase_if(doubts_, [&](const Doubt& one) {
    if (!one.check->result) return false;
    const auto& [outcome, bit, is_lasting] = one.check->result->front();
    if (!outcome->is_settled()) return false;
    if (outcome->check_failure(bit) && (failed.empty() || failed.back() != one.step)) failed.push_back(one.step);
    return true;
  });
  // One failure often leads to more, as a NaN does. A step raises only once.
  std::erase_if(doubts_, [&](const Doubt& one) {
    if (std::ranges::count(failed, one.step) == 0) return false;
    if (one.check->result) one.check->result->front().outcome->tell_this_thread();
    return true;
  });
  if (steps_.current() != nullptr && std::ranges::count(failed, steps_.current()->id) > 0) {
    for (const Unlaunched& one : std::exchange(unlaunched_, {})) one.check->recorder.reset();
    oldest_assertion_ = kNever;
  }
  const auto is_decided = [&](uint64_t step) {
    return std::ranges::count(failed, step) > 0 ||
           (!keeps_conditions && !std::ranges::count(doubts_, step, &Doubt::step));
  };
  if (previous_gradients_) {
    previous_gradients_->has_failed |= std::ranges::count(failed, previous_gradients_->step) > 0;
    if (!previous_gradients_->has_failed && is_decided(previous_gradients_->step)) previous_gradients_.reset();
  }
  if (earlier_in_step_.defined() && (steps_.current() == nullptr || is_decided(steps_.current()->id))) {
    const uint64_t oldest = oldest_in_step_;
    forget_step();
    if (failed.empty()) join_step(oldest);
  }
  return failed;
}

void OpenChecks::drop_unlaunched(bool with_step) {
  unlaunched_.clear();
  conjunctions_.clear();
  oldest_assertion_ = kNever;
  std::erase_if(doubts_, [](const Doubt& one) { return !one.check->result; });
  if (!with_step) return;
  forget_step();
  // The previous step's condition is of use only if that step ran.
  if (previous_gradients_ && !std::ranges::count(doubts_, previous_gradients_->step, &Doubt::step))
    previous_gradients_.reset();
}

void OpenChecks::forget_step() {
  oldest_in_step_ = kNever;
  earlier_in_step_ = {};
  conjunctions_.clear();
}

}  // namespace systolic::runtime
