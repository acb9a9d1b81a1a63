// What cross-entropy needs of the logits x W^T + b, a tile of classes at a time, so that they are never all held.
#include "base/features.h"
#include "ops/support/tiles.h"

namespace systolic::ops {
namespace {

constexpr int64_t kTileClasses = 2048;

Value contract(const Value& a, int64_t a_axis, const Value& b, int64_t b_axis) {
  return dot(a.to(b.dtype()), b, {{a_axis}, {b_axis}}, matmul_precision(), compute_type(b.dtype()));
}

struct Logits {
  Logits(const Value& x, const Value& weight, const std::optional<Value>& bias, const Value& targets)
      : x(x), weight(weight), bias(bias), targets(unsqueeze(targets.to(DType::s32), 1)) {
    check(x.rank() == 2 && weight.rank() == 2 && x.size(1) == weight.size(1) && targets.shape() == Dims{x.size(0)} &&
              is_floating(x.dtype()) && x.dtype() == weight.dtype(),
          "the input ", x, ", weight ", weight, " and target ", targets, " do not fit together");
  }

  Values for_each(const Values& state, const TileBody& body) const {
    const int64_t most = recording_features().has(Feature::vocabulary_tiles) ? kTileClasses : weight.size(0);
    return for_tiles(weight.size(0), std::min(weight.size(0), most), {}, state, body);
  }
  Value of(const Tile& classes) const {
    const Value product = contract(x, 1, classes.of(weight, 0), 1);
    const Value all = bias ? product + widen(classes.of(*bias, 0)) : product;
    return where(classes.is_new(), all, lowest(all.dtype()));
  }
  Value is_target(const Tile& classes) const { return eq(targets, classes.positions()) & classes.is_new(); }

  const Value& x;
  const Value& weight;
  const std::optional<Value>& bias;
  Value targets;
};

// For each row, the logarithm of the sum of exponentials, and the target's logit. A target out of range gives 0.
std::pair<Value, Value> logit_totals(const Value& x, const Value& weight, const std::optional<Value>& bias,
                                     const Value& targets) {
  const Logits logits(x, weight, bias, targets);
  const Value none = zeros({compute_type(x.dtype()), {x.size(0)}});
  const Value least = full_like(none, lowest(none.dtype()));
  const Values sums = logits.for_each({least, none, none}, [&](const Tile& classes, const Values& before) {
    const Value tile = logits.of(classes);
    const Value peak = maximum(before[0], amax(tile, {1}));
    const Value shift = where(eq(peak, least), 0, peak);
    return Values{peak, before[1] * exp(before[0] - shift) + sum(exp(tile - unsqueeze(shift, 1)), {1}),
                  before[2] + sum(where(logits.is_target(classes), tile, 0), {1})};
  });
  return {sums[0] + log(sums[1]), sums[2]};
}
const Lowering logit_totals_op{
    "logit_totals(Tensor x, Tensor weight, Tensor? bias, Tensor targets) -> (Tensor, Tensor)", logit_totals};

// The gradients of x, the weight and the bias. Without `for_weight` the second is empty, since a loop computes even
// the results that nobody reads.
std::array<Value, 3> logit_totals_backward(const Value& of_totals, const Value& of_picked, const Value& x,
                                           const Value& weight, const std::optional<Value>& bias, const Value& targets,
                                           const Value& log_totals, bool for_weight) {
  const Logits logits(x, weight, bias, targets);
  const Values empty{zeros_like(widen(x)), zeros({weight.dtype(), for_weight ? weight.shape() : Dims{0}}),
                     zeros({weight.dtype(), {weight.size(0)}})};
  const Values grads = logits.for_each(empty, [&](const Tile& classes, const Values& done) {
    const Value g = exp(logits.of(classes) - unsqueeze(log_totals, 1)) * unsqueeze(of_totals, 1) +
                    where(logits.is_target(classes), unsqueeze(of_picked, 1), 0);
    return Values{done[0] + contract(g, 1, classes.of(weight, 0), 0),
                  for_weight ? classes.write_to(done[1], 0, contract(g, 0, x, 0).to(x.dtype())) : done[1],
                  bias ? classes.write_to(done[2], 0, sum(g, {0}).to(x.dtype())) : done[2]};
  });
  return {grads[0].to(x.dtype()), grads[1], grads[2]};
}
const Lowering logit_totals_backward_op{
    "logit_totals_backward(Tensor of_totals, Tensor of_picked, Tensor x, Tensor weight, Tensor? bias, Tensor targets, "
    "Tensor log_totals, bool for_weight) -> (Tensor, Tensor, Tensor)",
    logit_totals_backward};

}  // namespace
}  // namespace systolic::ops
