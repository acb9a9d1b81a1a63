#include "ops/nn/normalization.h"

namespace systolic::ops::norms {
namespace {

using Running = std::optional<Target>;

MaybeValue value_of(const Running& running) { return running ? MaybeValue(running->value()) : std::nullopt; }

void update(const Running& running, const Value& observed, const Value& momentum) {
  if (!running) return;
  running->assign(momentum * reshape(observed, running->type().shape) + (1 - momentum) * widen(running->value()));
}

Moments observe_batch(const Value& x, const Running& running_mean, const Running& running_var, Number momentum) {
  check(x.numel() > 0, "input tensor must have at least one element, but got input_sizes = ", x.shape());
  const Dims axes = other_axes(x.rank(), {1});
  const auto count = static_cast<double>(count_over(x, axes));
  Moments batch = moments(x, axes);
  const Value share = input(momentum, compute_type(x.dtype()));
  update(running_mean, batch.mean, share);
  update(running_var, batch.variance * (count / (count - 1)), share);
  return batch;
}

Moments running_moments(const MaybeValue& mean, const MaybeValue& variance, const Dims& shape) {
  check_value(mean && variance, "running_mean and running_var must be defined in evaluation mode");
  return {spread(*mean, shape), spread(*variance, shape)};
}

std::array<Value, 3> batch_norm(const Value& x, const MaybeValue& weight, const MaybeValue& bias,
                                const Running& running_mean, const Running& running_var, bool training, Number momentum,
                                double eps) {
  check_value(running_mean.has_value() == running_var.has_value(),
              "running_mean and running_var must either both be None or neither be None");
  const Dims shape = per_channel(x);
  const MaybeValue known_mean = value_of(running_mean);
  const MaybeValue known_variance = value_of(running_var);
  const DType saved = parameter_dtype(x, {x.size(1)}, {weight, bias, known_mean, known_variance});
  const Value wide = widen(x);
  const auto [mean, variance] = training ? observe_batch(x, running_mean, running_var, momentum)
                                         : running_moments(known_mean, known_variance, shape);
  const Value inverse_std = rsqrt(variance + eps);
  const Value y = shifted((wide - mean) * scaled(inverse_std, weight, shape), bias, shape).to(x.dtype());
  if (!training) return {y, zeros({saved, {0}}), zeros({saved, {0}})};
  return {y, flatten(mean).to(saved), flatten(inverse_std).to(saved)};
}
const Lowering batch_norm_op{"native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.out", batch_norm,
                             Strides::like_image};

const Lowering batch_norm_without_statistics_op{
    "_native_batch_norm_legit.no_stats",
    [](const Value& x, const MaybeValue& weight, const MaybeValue& bias, bool training, Number momentum, double eps) {
      return batch_norm(x, weight, bias, {}, {}, training, momentum, eps);
    },
    Strides::like_image};

// The fourth result is scratch space that only cuDNN uses.
template <bool training>
std::array<Value, 4> batch_norm_with_reserve(const Value& x, const MaybeValue& weight, const MaybeValue& bias,
                                             const Running& mean, const Running& variance, Number momentum,
                                             double eps) {
  const auto results = batch_norm(x, weight, bias, mean, variance, training, momentum, eps);
  return {results[0], results[1], results[2], zeros({DType::u8, {0}})};
}
const Lowering batch_norm_with_update_op{"_batch_norm_with_update _batch_norm_with_update.out",
                                         batch_norm_with_reserve<true>, Strides::like_image};
const Lowering batch_norm_no_update_op{"_batch_norm_no_update", batch_norm_with_reserve<false>, Strides::like_image};

std::pair<Value, Value> batch_norm_update_stats(const Value& x, const Running& running_mean, const Running& running_var,
                                                Number momentum) {
  const DType saved = parameter_dtype(x, per_channel(x), {value_of(running_mean), value_of(running_var)});
  const auto [mean, variance] = observe_batch(widen(x), running_mean, running_var, momentum);
  return {flatten(mean).to(saved), flatten(variance).to(saved)};
}
const Lowering batch_norm_update_stats_op{"batch_norm_update_stats", batch_norm_update_stats};

std::array<Value, 3> batch_norm_backward(const Value& grad, const Value& x, const MaybeValue& weight,
                                         const Running& running_mean, const Running& running_var,
                                         const MaybeValue& saved_mean, const MaybeValue& saved_inverse_std,
                                         bool training, double eps, const Dims& wanted) {
  const Dims shape = per_channel(x);
  const Dims axes = other_axes(x.rank(), {1});
  const MaybeValue mean = training ? saved_mean : value_of(running_mean);
  const MaybeValue deviation = training ? saved_inverse_std : value_of(running_var);
  check(mean && deviation, "expected the ", training ? "saved" : "running", " statistics but got None");
  const Type parameter{weight ? weight->dtype() : mean->dtype(), {x.size(1)}};
  const Value g = spread(grad, x.shape());
  const Value inverse_std = training ? spread(*deviation, shape) : rsqrt(spread(*deviation, shape) + eps);
  const Value normalized = (widen(x) - spread(*mean, shape)) * inverse_std;
  // The weight is constant over the reduced axes, so the input's gradient shares its two sums with the parameters'.
  const Value gain = scaled(inverse_std, weight, shape);
  return {wanted[0] ? (training ? through_statistics(g, normalized, gain, axes) : g * gain).to(x.dtype()) : Value(),
          parameter_gradient(wanted[1], g * normalized, axes, parameter),
          parameter_gradient(wanted[2], g, axes, parameter)};
}
const Lowering batch_norm_backward_op{"native_batch_norm_backward batch_norm_backward", batch_norm_backward,
                                      Strides::like_any_image};

// SyncBatchNorm runs batch norm in these steps, and exchanges their results between ranks.
std::pair<Value, Value> batch_norm_stats(const Value& x, double eps) {
  const auto [mean, variance] = observe_batch(widen(x), {}, {}, 0);
  return {flatten(mean), flatten(rsqrt(variance + eps))};
}
const Lowering batch_norm_stats_op{"batch_norm_stats", batch_norm_stats};

std::pair<Value, Value> batch_norm_gather_stats(Ignored, const Value& means, const Value& inverse_stds,
                                                const Running& running_mean, const Running& running_var,
                                                Number momentum, double eps, const Value& rank_counts) {
  const Value counts = reshape(rank_counts, {means.size(0), 1}).to(compute_type(means.dtype()));
  const Value count = sum(counts, {0});
  const auto over_ranks = [&](const Value& each) { return sum(where(counts > 0, each * counts, 0), {0}) / count; };
  const Value mean = over_ranks(widen(means));
  const Value variance = over_ranks(1 / square(widen(inverse_stds)) - eps + square(means - mean));
  update(running_mean, mean, input(momentum, mean.dtype()));
  update(running_var, variance * (count / (count - 1)), input(momentum, mean.dtype()));
  return {mean, rsqrt(variance + eps)};
}
const Lowering batch_norm_gather_stats_op{"batch_norm_gather_stats_with_counts", batch_norm_gather_stats};

Value batch_norm_elemt(const Value& x, const MaybeValue& weight, const MaybeValue& bias, const Value& mean,
                       const Value& inverse_std) {
  const Dims shape = per_channel(x);
  return shifted((widen(x) - spread(mean, shape)) * scaled(spread(inverse_std, shape), weight, shape), bias, shape)
      .to(x.dtype());
}
const Lowering batch_norm_elemt_op{"batch_norm_elemt", batch_norm_elemt, Strides::like_image};

std::array<Value, 4> batch_norm_backward_reduce(const Value& grad, const Value& x, const Value& mean,
                                                const Value& inverse_std, const MaybeValue& weight, bool for_input,
                                                bool for_weight, bool for_bias) {
  const Dims axes = other_axes(x.rank(), {1});
  const Value sums = sum(widen(grad), axes);
  const Value products = sum(widen(grad) * (widen(x) - spread(mean, per_channel(x))), axes);
  const DType dtype = weight ? weight->dtype() : sums.dtype();
  return {for_input ? sums : Value(), for_input ? products : Value(),
          for_weight ? (products * inverse_std).to(dtype) : Value(), for_bias ? sums.to(dtype) : Value()};
}
const Lowering batch_norm_backward_reduce_op{"batch_norm_backward_reduce", batch_norm_backward_reduce};

Value batch_norm_backward_elemt(const Value& grad, const Value& x, const Value& mean, const Value& inverse_std,
                                const MaybeValue& weight, const Value& sums, const Value& products,
                                const Value& counts) {
  const Dims shape = per_channel(x);
  const Value count = sum(counts.to(compute_type(x.dtype())), all_axes(counts));
  const Value slope = spread(products * square(inverse_std), shape) / count;
  const Value centered = widen(grad) - spread(sums, shape) / count - (widen(x) - spread(mean, shape)) * slope;
  return (centered * scaled(spread(inverse_std, shape), weight, shape)).to(x.dtype());
}
const Lowering batch_norm_backward_elemt_op{"batch_norm_backward_elemt", batch_norm_backward_elemt,
                                            Strides::like_any_image};

}  // namespace
}  // namespace systolic::ops::norms
