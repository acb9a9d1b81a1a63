// Connectionist temporal classification (Graves et al., 2006), in log space.
//
// A target of n labels has 2n + 1 states: its labels, with a blank before, between and after them. Arrays are
// [time, batch, states]. The lengths are inputs of the program, so batches of padded targets share one program.
#include <limits>
#include <numeric>

#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

constexpr double kImpossible = -std::numeric_limits<double>::infinity();

Value as_column(const Dims& numbers) {
  Values items;
  for (const int64_t number : numbers) items.push_back(input(number, DType::s32));
  return unsqueeze(stack(items, 0), 1);
}

Value log_sum_exp(const Value& x, int64_t axis) {
  const Value peak = amax(x, {axis}, keep_dims);
  const Value shift = where(eq(peak, kImpossible), 0, peak);
  return log(sum(exp(x - shift), {axis})) + squeeze(shift, axis);
}

// Moves each state's entry `by` states on.
Value moved_along(const Value& x, int64_t by, double fill = kImpossible) {
  const int64_t states = x.size(1);
  const int64_t start = std::max<int64_t>(-by, 0);
  return slice_axis(pad_axis(x, fill, 1, std::max<int64_t>(by, 0), start), 1, start, start + states);
}

Value at_time(const Value& x, const Value& t) { return squeeze(dynamic_slice_axis(x, 0, t, 1), 0); }
Value with_time(const Value& x, const Value& t, const Value& row) {
  return dynamic_update_axis(x, unsqueeze(row, 0), 0, t);
}

void check_lengths(const Dims& lengths, int64_t batch, int64_t most, std::string_view name) {
  check(std::ssize(lengths) == batch, name, " must be of size batch_size, ", batch, ", but has ", lengths.size(),
        " values");
  for (const int64_t length : lengths) {
    check(0 <= length && length <= most, "Expected ", name, " to have values from 0 to ", most, ", but got value ",
          length);
  }
}

// [batch, labels], whether the targets came padded or one after another.
Value padded_targets(const Value& targets, const Dims& lengths) {
  if (targets.rank() == 2) {
    check(targets.size(0) == std::ssize(lengths), "expected ", lengths.size(), " targets but got ", targets);
    return targets;
  }
  Dims starts = lengths;
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), int64_t{0});
  check(targets.numel() == starts.back() + lengths.back(), "expected ", starts.back() + lengths.back(),
        " labels, the sum of target_lengths, but got ", targets);
  return take(targets, as_column(starts) + iota(std::ranges::max(lengths)), 0);
}

struct Lattice {
  Lattice(const Value& log_probs, const Value& targets, const Dims& input_lengths, const Dims& target_lengths,
          int64_t blank) {
    check(log_probs.rank() == 3 && log_probs.numel() > 0,
          "log_probs must be a [time, batch, classes] tensor that is not empty, but is ", log_probs);
    check_dtype(is_floating(log_probs.dtype()), log_probs.dtype());
    check(is_integer(targets.dtype()) && (targets.rank() == 1 || targets.rank() == 2),
          "targets must be a vector or a matrix of integers but is ", targets);
    const int64_t batch = log_probs.size(1);
    check(0 <= blank && blank < log_probs.size(2), "blank must be in label range, below ", log_probs.size(2),
          ", but is ", blank);
    check_lengths(input_lengths, batch, log_probs.size(0), "input_lengths");
    check_lengths(target_lengths, batch, targets.size(-1), "target_lengths");

    steps = as_column(input_lengths);
    const Value label_count = as_column(target_lengths);
    const Value padded = padded_targets(targets, target_lengths);
    const Value labels = checked_indices(where(iota(padded.size(1)) < label_count, padded, blank), log_probs.size(2));
    const Value classes =
        labels.numel() == 0 ? full({batch, 1}, blank, DType::s32) : pad_axis(labels, blank, 1, 1, 1, 1);
    state_classes = broadcast_to(classes, Dims{log_probs.size(0)} + classes.shape());
    emissions = take_along_axis(widen(log_probs), state_classes, 2);
    may_skip_to = ne(classes, moved_along(classes, 2, 0));
    const Value state = iota(classes.shape(), 1);
    is_final = eq(state, 2 * label_count) | eq(state, 2 * label_count - 1);
  }

  Value certain_where(const Value& condition) const {
    return where(condition, constant(0, emissions.dtype()), kImpossible);
  }

  Value steps;
  Value state_classes;
  Value emissions;
  // A path may jump over a blank, unless that lies between two equal labels.
  Value may_skip_to;
  Value is_final;
};

// The loss of each sample, and alpha as [batch, time, states]: the log probability of reaching a state at a time.
std::pair<Value, Value> ctc_loss(const Value& log_probs, const Value& targets, const Dims& input_lengths,
                                 const Dims& target_lengths, int64_t blank) {
  const Lattice lattice(log_probs, targets, input_lengths, target_lengths, blank);
  const Value start = lattice.certain_where(eq(iota(lattice.is_final.shape(), 1), 0));
  const Values last =
      for_loop(log_probs.size(0), {start, zeros_like(lattice.emissions)}, [&](const Value& t, const Values& state) {
        const Value& before = state[0];
        const Value ways =
            stack({before, moved_along(before, 1), where(lattice.may_skip_to, moved_along(before, 2), kImpossible)}, 0);
        const Value alpha = where(t < lattice.steps, log_sum_exp(ways, 0) + at_time(lattice.emissions, t), before);
        return Values{alpha, with_time(state[1], t, alpha)};
      });
  const Value loss = -log_sum_exp(where(lattice.is_final, last[0], kImpossible), 1);
  return {loss.to(log_probs.dtype()), swap_axes(last[1], 0, 1).to(log_probs.dtype())};
}
const Lowering ctc_loss_op{"_ctc_loss", ctc_loss};

// As on the CPU, this is the gradient of the scores before log_softmax, which log_softmax's gradient leaves unchanged.
Value ctc_loss_backward(const Value& grad, const Value& log_probs, const Value& targets, const Dims& input_lengths,
                        const Dims& target_lengths, const Value& losses, const Value& alphas, int64_t blank,
                        bool zero_infinity) {
  const Lattice lattice(log_probs, targets, input_lengths, target_lengths, blank);
  const int64_t time = log_probs.size(0);
  const Value finish = lattice.certain_where(lattice.is_final);
  // Beta is the log probability of finishing from a state, without that state's own emission.
  const Value betas = for_loop(time, {finish, zeros_like(lattice.emissions)}, [&](const Value& i, const Values& state) {
    const Value t = time - 1 - i;
    const Value& after = state[0];
    const Value ways =
        stack({after, moved_along(after, -1), moved_along(where(lattice.may_skip_to, after, kImpossible), -2)}, 0);
    const Value beta = where(t + 1 < lattice.steps, log_sum_exp(ways, 0), finish);
    return Values{beta + at_time(lattice.emissions, t), with_time(state[1], t, beta)};
  })[1];
  const Value loss = unsqueeze(widen(losses), 1);
  const Value visits = exp(swap_axes(widen(alphas), 0, 1) + betas + loss);
  const Value slopes = put_along_axis(Combiner::add, exp(widen(log_probs)), lattice.state_classes, -visits, 2);
  const Value is_infinite = eq(loss, -kImpossible);
  const Value g = where(is_infinite, zero_infinity ? 0 : std::numeric_limits<double>::quiet_NaN(),
                        slopes * unsqueeze(widen(grad), 1));
  return where(iota({time, 1, 1}, 0) < lattice.steps, g, 0).to(log_probs.dtype());
}
const Lowering ctc_loss_backward_op{"_ctc_loss_backward", ctc_loss_backward};

}  // namespace
}  // namespace systolic::ops
