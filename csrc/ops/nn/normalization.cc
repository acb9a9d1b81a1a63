// Layer, group and weight norm.
#include "ops/nn/normalization.h"

namespace systolic::ops::norms {
namespace {

Dims layer_axes(const Value& x, const Dims& shape, const MaybeValue& weight, const MaybeValue& bias) {
  check(!shape.empty(), "Expected normalized_shape to be at least 1-dimensional, i.e., containing at least one ",
        "element, but got normalized_shape = ", shape);
  for (const auto& [name, parameter] : {std::pair{"weight", weight}, std::pair{"bias", bias}}) {
    if (!parameter) continue;
    check(parameter->shape() == shape, "Expected ", name, " to be of same shape as normalized_shape, but got ", name,
          " of shape ", parameter->shape(), " and normalized_shape = ", shape);
  }
  check(x.rank() >= std::ssize(shape) && x.shape().last(shape.size()) == shape, "Given normalized_shape=", shape,
        ", expected input with shape ending in those sizes, but got input of size", x.shape());
  return range(x.rank() - std::ssize(shape), x.rank());
}

std::array<Value, 3> layer_norm(const Value& x, const Dims& shape, const MaybeValue& weight, const MaybeValue& bias,
                                double eps) {
  const Dims axes = layer_axes(x, shape, weight, bias);
  const DType saved = parameter_dtype(x, shape, {weight, bias});
  const auto [mean, variance] = moments(x, axes);
  const Value inverse_std = rsqrt(variance + eps);
  const Value y = shifted(scaled((widen(x) - mean) * inverse_std, weight, shape), bias, shape);
  return {y.to(x.dtype()), mean.to(saved), inverse_std.to(saved)};
}
const Lowering layer_norm_op{"native_layer_norm", layer_norm};

std::array<Value, 3> layer_norm_backward(const Value& grad, const Value& x, const Dims& shape, const Value& mean,
                                         const Value& saved_inverse_std, const MaybeValue& weight,
                                         const MaybeValue& bias, const Dims& wanted) {
  const Dims axes = layer_axes(x, shape, weight, bias);
  const Dims rows = other_axes(x.rank(), axes);
  const Type parameter{parameter_dtype(x, shape, {weight, bias}), shape};
  const Dims per_row = with_last(x.shape(), Dims::filled(shape.size(), 1));
  const Value g = spread(grad, x.shape());
  const Value inverse_std = spread(saved_inverse_std, per_row);
  const Value normalized = (widen(x) - spread(mean, per_row)) * inverse_std;
  return {
      wanted[0] ? through_statistics(scaled(g, weight, shape), normalized, inverse_std, axes).to(x.dtype()) : Value(),
      parameter_gradient(wanted[1], g * normalized, rows, parameter),
      parameter_gradient(wanted[2], g, rows, parameter)};
}
const Lowering layer_norm_backward_op{"native_layer_norm_backward", layer_norm_backward};

// Group norm sums over the image first and over a group's channels second, so the image is never reshaped.
class Groups {
 public:
  Groups(const Value& x, int64_t batch, int64_t channels, int64_t pixels, int64_t groups)
      : image_axes_(range(2, x.rank())),
        grouped_{batch, groups, groups > 0 ? channels / groups : 0},
        count_(grouped_[2] * pixels) {
    check(groups > 0, "Expected num groups to be greater than 0, got ", groups);
    check(channels % groups == 0,
          "Expected number of channels in input to be divisible by num_groups, but got input of shape ", x.shape(),
          " and num_groups=", groups);
    check(x.rank() >= 2 && x.shape().first(2) == Dims{batch, channels} && x.numel() == batch * channels * pixels,
          "the input ", x, " does not have N=", batch, ", C=", channels, " and HxW=", pixels);
  }

  Value image_sums(const Value& x) const { return sum(x, image_axes_); }
  // From [batch, channels] to [batch, groups].
  Value mean(const Value& image_sums) const {
    return sum(reshape(image_sums, grouped_), {2}) / std::max<int64_t>(count_, 1);
  }
  // From [batch, groups] to what broadcasts against the input.
  Value expand(const Value& statistic) const {
    const Value repeated = broadcast_in_dim(spread(statistic, grouped_.first(2)), grouped_, {0, 1});
    return reshape(repeated, Dims{grouped_[0], grouped_[1] * grouped_[2]} + Dims::filled(image_axes_.size(), 1));
  }

 private:
  Dims image_axes_;
  Dims grouped_;
  int64_t count_;
};

std::array<Value, 3> group_norm(const Value& x, const MaybeValue& weight, const MaybeValue& bias, int64_t batch,
                                int64_t channels, int64_t pixels, int64_t group_count, double eps) {
  const Groups groups(x, batch, channels, pixels, group_count);
  const Dims shape = per_channel(x);
  const DType saved = parameter_dtype(x, {channels}, {weight, bias});
  const auto [mean, variance] = moments(
      x, [&](const Value& terms) { return groups.mean(groups.image_sums(terms)); },
      [&](const Value& statistic) { return groups.expand(statistic); });
  const Value centered = widen(x) - groups.expand(mean);
  const Value inverse_std = rsqrt(variance + eps);
  const Value y = shifted(centered * scaled(groups.expand(inverse_std), weight, shape), bias, shape);
  return {y.to(x.dtype()), mean.to(saved), inverse_std.to(saved)};
}
const Lowering group_norm_op{"native_group_norm", group_norm, Strides::like_image};

std::array<Value, 3> group_norm_backward(const Value& grad, const Value& x, const Value& mean,
                                         const Value& saved_inverse_std, const MaybeValue& weight, int64_t batch,
                                         int64_t channels, int64_t pixels, int64_t group_count, const Dims& wanted) {
  const Groups groups(x, batch, channels, pixels, group_count);
  const Type parameter{weight ? weight->dtype() : mean.dtype(), {channels}};
  const Value g = spread(grad, x.shape());
  const Value inverse_std = groups.expand(saved_inverse_std);
  const Value normalized = (widen(x) - groups.expand(mean)) * inverse_std;
  const Value sums = groups.image_sums(g);
  const Value products = groups.image_sums(g * normalized);
  const auto group_mean = [&](const Value& terms) {
    return groups.expand(groups.mean(scaled(terms, weight, {channels})));
  };
  const Value of_input =
      (scaled(g, weight, per_channel(x)) - group_mean(sums) - normalized * group_mean(products)) * inverse_std;
  return {wanted[0] ? of_input.to(x.dtype()) : Value(), parameter_gradient(wanted[1], products, {0}, parameter),
          parameter_gradient(wanted[2], sums, {0}, parameter)};
}
const Lowering group_norm_backward_op{"native_group_norm_backward", group_norm_backward, Strides::like_any_image};

std::pair<Value, Value> weight_norm(const Value& v, const Value& g, int64_t dim) {
  check_dtype(is_floating(v.dtype()), v.dtype());
  const Value wide = widen(v);
  const Value norm = sqrt(sum(square(wide), other_axes(v.rank(), {wrap_axis(dim, v.rank())}), keep_dims));
  return {(wide * (spread(g, norm.shape()) / norm)).to(v.dtype()), reshape(norm, g.shape())};
}
const Lowering weight_norm_op{"_weight_norm_interface", weight_norm};

std::pair<Value, Value> weight_norm_backward(const Value& grad, const Value& v, const Value& g, const Value& saved_norm,
                                             int64_t dim) {
  const Value along = sum(widen(grad) * widen(v), other_axes(v.rank(), {wrap_axis(dim, v.rank())}), keep_dims);
  const Value norm = spread(saved_norm, along.shape());
  const Value of_v = spread(g, along.shape()) / norm * (widen(grad) - widen(v) * (along / square(norm)));
  return {of_v.to(v.dtype()), reshape(along / norm, g.shape()).to(g.dtype())};
}
const Lowering weight_norm_backward_op{"_weight_norm_interface_backward", weight_norm_backward};

}  // namespace
}  // namespace systolic::ops::norms
