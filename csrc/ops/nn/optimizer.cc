// The fused optimizers, and the ops of GradScaler.
#include <cmath>

#include "ops/pointwise/foreach.h"

namespace systolic::ops {
namespace {

using Targets = std::vector<Target>;

// What the steps of all the optimizers share: their dtype, unscaling the gradients, and skipping after an overflow.
class Step {
 public:
  Step(const Targets& parameters, const Targets& grads, bool maximize, const std::optional<Value>& grad_scale,
       const std::optional<Value>& found_inf)
      : parameters_(parameters), grads_(grads), maximize_(maximize), grad_scale_(grad_scale) {
    for (const Target& parameter : parameters) {
      if (supported(parameter.type().dtype, is_floating) == DType::f64) dtype_ = DType::f64;
    }
    check_one_each(grads);
    if (found_inf) skipped_ = eq(reshape(*found_inf, {}), 1);
  }

  void check_one_each(const Targets& states) const {
    check_length(states, parameters_.size());
    for (size_t i = 0; i < states.size(); ++i) {
      check(states[i].type().shape == parameters_[i].type().shape, "a parameter is ", parameters_[i].type(),
            " but its gradient or state is ", states[i].type());
    }
  }

  // Call it once for each setting, so that all parameters share the input.
  Value setting(const Operand& value) const { return reshape(value.to(dtype_), {}); }

  Value gradient(size_t i) const {
    Value grad = widen(grads_[i].value());
    if (grad_scale_) grad = update(grads_[i], grad / setting(*grad_scale_));
    return maximize_ ? -grad : grad;
  }

  Value update(const Target& target, const Value& value) const {
    target.assign(skipped_ ? where(*skipped_, target.value(), value) : value);
    return value;
  }

 private:
  const Targets& parameters_;
  const Targets& grads_;
  bool maximize_;
  std::optional<Value> grad_scale_;
  std::optional<Value> skipped_;
  DType dtype_ = DType::f32;
};

enum class Decay : uint8_t { through_gradient, decoupled };

template <Decay kind>
void adam(const Targets& parameters, const Targets& grads, const Targets& means, const Targets& squares,
          const Targets& largest_squares, const Values& counts, const Operand& lr, double beta1, double beta2,
          double weight_decay, Number eps, bool amsgrad, bool maximize, const std::optional<Value>& grad_scale,
          const std::optional<Value>& found_inf) {
  const Step step(parameters, grads, maximize, grad_scale, found_inf);
  step.check_one_each(means);
  step.check_one_each(squares);
  if (amsgrad) step.check_one_each(largest_squares);
  check_length(counts, parameters.size());
  const Value rate = step.setting(lr);
  const Value decay = step.setting(Number(weight_decay));
  const Value floor = step.setting(eps);
  // From double on the host: float32 would keep only four digits of 1 - 0.999.
  const Value share1 = step.setting(Number(1 - beta1));
  const Value share2 = step.setting(Number(1 - beta2));
  const Value log_beta1 = step.setting(Number(std::log(beta1)));
  const Value log_beta2 = step.setting(Number(std::log(beta2)));
  for (size_t i = 0; i < parameters.size(); ++i) {
    Value x = widen(parameters[i].value());
    Value grad = step.gradient(i);
    if (weight_decay != 0 && kind == Decay::through_gradient) grad = grad + contractible_mul(decay, x);
    if (weight_decay != 0 && kind == Decay::decoupled) x = x * (1 - rate * decay);
    const Value old_mean = widen(means[i].value());
    const Value mean = step.update(means[i], old_mean + contractible_mul(share1, grad - old_mean));
    Value power = step.update(squares[i], (1 - share2) * squares[i].value() + contractible_mul(share2, square(grad)));
    if (amsgrad) power = step.update(largest_squares[i], maximum(largest_squares[i].value(), power));
    const Value count = step.setting(counts[i]);
    const Value step_size = rate / -expm1(count * log_beta1);
    step.update(parameters[i], x - step_size * mean / (sqrt(power) * rsqrt(-expm1(count * log_beta2)) + floor));
  }
}
const Lowering adam_op{"_fused_adam_ _fused_adam_.tensor_lr", adam<Decay::through_gradient>};
const Lowering adamw_op{"_fused_adamw_ _fused_adamw_.tensor_lr", adam<Decay::decoupled>};

void sgd(const Targets& parameters, const Targets& grads, const Targets& velocities, Number weight_decay,
         Number momentum, const Operand& lr, double dampening, bool nesterov, bool maximize, bool is_first_step,
         const std::optional<Value>& grad_scale, const std::optional<Value>& found_inf) {
  const Step step(parameters, grads, maximize, grad_scale, found_inf);
  if (!momentum.equals(0)) step.check_one_each(velocities);
  const Value rate = step.setting(lr);
  const Value decay = step.setting(weight_decay);
  const Value kept = step.setting(momentum);
  const Value share = step.setting(Number(1 - dampening));
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Value x = widen(parameters[i].value());
    Value grad = step.gradient(i);
    if (!weight_decay.equals(0)) grad = grad + decay * x;
    if (!momentum.equals(0)) {
      const Value velocity =
          step.update(velocities[i], is_first_step ? grad : kept * velocities[i].value() + share * grad);
      grad = nesterov ? grad + kept * velocity : velocity;
    }
    step.update(parameters[i], x - rate * grad);
  }
}
const Lowering sgd_op{"_fused_sgd_ _fused_sgd_.tensor_lr", sgd};

void adagrad(const Targets& parameters, const Targets& grads, const Targets& sums, const Values& counts,
             const Operand& lr, Number lr_decay, Number weight_decay, Number eps, bool maximize,
             const std::optional<Value>& grad_scale, const std::optional<Value>& found_inf) {
  const Step step(parameters, grads, maximize, grad_scale, found_inf);
  step.check_one_each(sums);
  check_length(counts, parameters.size());
  const Value rate = step.setting(lr);
  const Value slowing = step.setting(lr_decay);
  const Value decay = step.setting(weight_decay);
  const Value floor = step.setting(eps);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Value x = widen(parameters[i].value());
    Value grad = step.gradient(i);
    if (!weight_decay.equals(0)) grad = grad + decay * x;
    const Value total = step.update(sums[i], sums[i].value() + square(grad));
    const Value step_size = rate / (1 + (step.setting(counts[i]) - 1) * slowing);
    step.update(parameters[i], x - step_size * grad / (sqrt(total) + floor));
  }
}
const Lowering adagrad_op{"_fused_adagrad_ _fused_adagrad_.tensor_lr", adagrad};

Value only_element(const Value& x, std::string_view name, DType dtype) {
  check(x.numel() == 1 && x.dtype() == dtype, name, " must be a 1-element ", dtype, " tensor but is ", x);
  return reshape(x, {});
}

void unscale(const Targets& grads, const Target& found_inf, const Value& inverse_scale) {
  const Value factor = only_element(inverse_scale, "inv_scale", DType::f32);
  Value found = only_element(found_inf.value(), "found_inf", DType::f32);
  for (const Target& target : grads) {
    const Value grad = widen(target.value());
    check_dtype(is_floating(grad.dtype()), grad.dtype());
    found = where(amin(is_finite(grad), all_axes(grad)), found, 1);
    target.assign(grad * factor);
  }
  found_inf.assign(reshape(found, found_inf.type().shape));
}
const Lowering unscale_op{"_amp_foreach_non_finite_check_and_unscale_", unscale};

Value update_scale(const Value& old_scale, const Target& tracker, const Value& found_inf, Number growth, Number backoff,
                   Number interval) {
  const Value scale = only_element(old_scale, "current_scale", DType::f32);
  const Value overflowed = ne(only_element(found_inf, "found_inf", DType::f32), 0);
  const Value good_steps = only_element(tracker.value(), "growth_tracker", DType::s32) + 1;
  const Value is_due = eq(good_steps, interval);
  tracker.assign(reshape(where(overflowed | is_due, 0, good_steps), tracker.type().shape));
  const Value grown = scale * growth;
  return reshape(where(overflowed, scale * backoff, where(is_due & is_finite(grown), grown, scale)), old_scale.shape());
}
const Lowering update_scale_op{"_amp_update_scale_", update_scale};

}  // namespace
}  // namespace systolic::ops
