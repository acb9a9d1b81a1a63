// Losses that compare each element with its own target.
#include "ops/nn/loss_reduction.h"

namespace systolic::ops {
namespace {

DType loss_dtype(const Value& x, const Value& target) {
  const DType dtype = result_type(x, target);
  check_dtype(is_floating(dtype), dtype);
  return dtype;
}

// `loss` maps the differences between the input and the target to their losses.
template <class Loss>
Value distance_loss(const Value& x, const Value& target, int64_t reduction, Loss loss) {
  const DType dtype = loss_dtype(x, target);
  return reduce_losses(loss(widen(x.to(dtype)) - widen(target.to(dtype))), reduction).to(dtype);
}

// `slope` is the derivative of such a map.
template <class Slope>
Value distance_loss_backward(const Value& grad, const Value& x, const Value& target, int64_t reduction, Slope slope) {
  const DType dtype = loss_dtype(x, target);
  const Value difference = widen(x.to(dtype)) - widen(target.to(dtype));
  return (slope(difference) * gradient_of_each(grad, reduction, x.numel())).to(x.dtype());
}

Value mse_loss(const Value& x, const Value& target, int64_t reduction) {
  return distance_loss(x, target, reduction, square);
}
const Lowering mse_loss_op{"mse_loss", mse_loss};

Value mse_loss_backward(const Value& grad, const Value& x, const Value& target, int64_t reduction) {
  return distance_loss_backward(grad, x, target, reduction, [](const Value& d) { return 2 * d; });
}
const Lowering mse_loss_backward_op{"mse_loss_backward", mse_loss_backward};

Value smooth_l1_loss(const Value& x, const Value& target, int64_t reduction, Number beta) {
  check(beta.real() >= 0, "smooth_l1_loss does not support negative values for beta, but got ", beta);
  return distance_loss(x, target, reduction, [&](const Value& d) {
    const Value b = input(beta, d.dtype());
    return where(abs(d) < b, 0.5 * square(d) / b, abs(d) - 0.5 * b);
  });
}
const Lowering smooth_l1_loss_op{"smooth_l1_loss", smooth_l1_loss};

Value smooth_l1_loss_backward(const Value& grad, const Value& x, const Value& target, int64_t reduction, Number beta) {
  return distance_loss_backward(grad, x, target, reduction,
                                [&](const Value& d) { return where(abs(d) < beta, d / beta, sign(d)); });
}
const Lowering smooth_l1_loss_backward_op{"smooth_l1_loss_backward", smooth_l1_loss_backward};

Value huber_loss(const Value& x, const Value& target, int64_t reduction, Number delta) {
  check(delta.real() > 0, "huber_loss does not support non-positive values for delta, but got ", delta);
  return distance_loss(x, target, reduction, [&](const Value& d) {
    const Value bend = input(delta, d.dtype());
    return where(abs(d) < bend, 0.5 * square(d), bend * (abs(d) - 0.5 * bend));
  });
}
const Lowering huber_loss_op{"huber_loss", huber_loss, Strides::elementwise};

Value huber_loss_backward(const Value& grad, const Value& x, const Value& target, int64_t reduction, Number delta) {
  return distance_loss_backward(grad, x, target, reduction,
                                [&](const Value& d) { return clamp(d, Number(-delta.real()), delta); });
}
const Lowering huber_loss_backward_op{"huber_loss_backward", huber_loss_backward};

Value weighted(const Value& x, const std::optional<Value>& weight) {
  return weight ? x * broadcast_to(weight->to(x.dtype()), x.shape()) : x;
}

Value probability_targets(const Value& x, const Value& target) {
  check(x.dtype() == target.dtype(), "Found dtype ", target.dtype(), " but expected ", x.dtype());
  check_dtype(is_floating(x.dtype()), x.dtype());
  return widen(reshape(target, x.shape()));
}

Value binary_cross_entropy(const Value& x, const Value& target, const std::optional<Value>& weight, int64_t reduction) {
  const Value p = widen(x);
  const Value t = probability_targets(x, target);
  require((p >= 0) & (p <= 1), ErrorKind::runtime, "all elements of input should be between 0 and 1");
  require((t >= 0) & (t <= 1), ErrorKind::runtime, "all elements of target should be between 0 and 1");
  constexpr double kLowestLog = -100;
  const Value losses = (t - 1) * maximum(log1p(-p), kLowestLog) - t * maximum(log(p), kLowestLog);
  return reduce_losses(weighted(losses, weight), reduction).to(x.dtype());
}
const Lowering binary_cross_entropy_op{"binary_cross_entropy", binary_cross_entropy, Strides::elementwise};

Value binary_cross_entropy_backward(const Value& grad, const Value& x, const Value& target,
                                    const std::optional<Value>& weight, int64_t reduction) {
  const Value p = widen(x);
  const Value slope = (p - probability_targets(x, target)) / maximum((1 - p) * p, 1e-12F);
  return weighted(slope * gradient_of_each(grad, reduction, x.numel()), weight).to(x.dtype());
}
const Lowering binary_cross_entropy_backward_op{"binary_cross_entropy_backward", binary_cross_entropy_backward,
                                                Strides::elementwise};

Value soft_margin_loss(const Value& x, const Value& target, int64_t reduction) {
  check_dtype(is_floating(x.dtype()), x.dtype());
  const Value margin = widen(x) * target.to(compute_type(x.dtype()));
  return reduce_losses(log1p(exp(-margin)), reduction).to(x.dtype());
}
const Lowering soft_margin_loss_op{"soft_margin_loss", soft_margin_loss};

Value soft_margin_loss_backward(const Value& grad, const Value& x, const Value& target, int64_t reduction) {
  const Value t = target.to(compute_type(x.dtype()));
  return (-t / (1 + exp(widen(x) * t)) * gradient_of_each(grad, reduction, x.numel())).to(x.dtype());
}
const Lowering soft_margin_loss_backward_op{"soft_margin_loss_backward", soft_margin_loss_backward};

}  // namespace
}  // namespace systolic::ops
