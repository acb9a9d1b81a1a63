// Activation functions and their gradients.
#include <numbers>

#include "ops/pointwise/pointwise.h"
#include "ops/random/draw.h"

namespace systolic::ops {
namespace {

// A function of floats, or its gradient, computed wide.
template <class Formula>
Value activation(const Value& x, const Formula& formula) {
  return computed_as(supported(x.dtype(), is_floating), formula, x);
}
template <class Formula>
Value gradient(const Value& grad, const Value& x, const Formula& formula) {
  return computed_as(supported(result_type(grad, x), is_floating), formula, grad, x);
}

Value relu(const Value& x) {
  check(x.dtype() != DType::pred, "Boolean inputs not supported for relu");
  check_dtype(!is_complex(x.dtype()), x.dtype());
  return maximum(x, 0);
}
const Pointwise relu_op{"relu", relu};

// Every ReLU's gradient comes here with a limit of 0, which then need not be an input.
Value at_most(const Value& x, const Number& limit) {
  check_dtype(is_real_number(x.dtype()), x.dtype());
  return limit.equals(0) ? x <= 0 : widen(x) <= checked_input(limit, compute_type(x.dtype()));
}

Value threshold(const Value& x, const Number& limit, const Number& value) {
  return where(at_most(x, limit), checked_input(value, x.dtype()), x);
}
const Pointwise threshold_op{"threshold", threshold};

Value threshold_backward(const Value& grad, const Value& x, const Number& limit) {
  return where(at_most(x, limit), 0, grad.to(result_type(grad, x)));
}
const Pointwise threshold_backward_op{"threshold_backward", threshold_backward};

Value leaky(const Value& x, const Value& y, const Operand& slope) { return where(x > 0, y, y * slope); }

Value leaky_relu(const Value& x, const Number& slope) {
  return activation(x, [&](const Value& x) { return leaky(x, x, slope); });
}
const Pointwise leaky_relu_op{"leaky_relu", leaky_relu};

Value leaky_relu_backward(const Value& grad, const Value& x, const Number& slope) {
  return gradient(grad, x, [&](const Value& g, const Value& x) { return leaky(x, g, slope); });
}
const Pointwise leaky_relu_backward_op{"leaky_relu_backward", leaky_relu_backward};

Value prelu(const Value& x, const Value& weight) { return leaky(x, x, weight); }
const Pointwise prelu_op{"_prelu_kernel", Binary{prelu, is_floating}};

std::pair<Value, Value> prelu_backward(const Value& grad, const Value& x, const Value& weight) {
  return {leaky(x, grad, weight), where(x > 0, 0, x * grad)};
}
const Pointwise prelu_backward_op{"_prelu_kernel_backward", prelu_backward};

// The slopes drawn in training are kept in `noise` for the gradient.
Value rrelu(const Value& input, const Target& noise, const Number& lower, const Number& upper, bool training,
            const Random& random) {
  check(noise.type().shape == input.shape(),
        "noise tensor shape must match self tensor shape. Got self.shape = ", input.shape(),
        " noise.shape = ", noise.type().shape);
  if (!training) return leaky_relu(input, (lower.real() + upper.real()) / 2);
  return activation(input, [&](const Value& x) {
    const Value slopes = where(x <= 0, lower + Number(upper.real() - lower.real()) * unit_uniform(random, x.type()), 1);
    noise.assign(slopes);
    return x * slopes;
  });
}
const Pointwise rrelu_op{"rrelu_with_noise rrelu_with_noise_ rrelu_with_noise.out", rrelu};

Value elu(const Value& x, const Number& alpha, const Number& scale, const Number& input_scale) {
  return activation(x, [&](const Value& x) { return where(x > 0, x, expm1(x * input_scale) * alpha) * scale; });
}
const Pointwise elu_op{"elu", elu};

Value elu_backward(const Value& grad, const Number& alpha, const Number& scale, const Number& input_scale,
                   bool is_result, const Value& x_or_result) {
  return gradient(grad, x_or_result, [&](const Value& g, const Value& x) {
    const Number depth = alpha.real() * scale.real();
    return g * where(x <= 0, (is_result ? x + depth : exp(x * input_scale) * depth) * input_scale, scale);
  });
}
const Pointwise elu_backward_op{"elu_backward", elu_backward};

// GELU is x times the normal distribution function, or times this approximation of it.
constexpr double kRootHalf = std::numbers::sqrt2 / 2;
constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;
Value gelu_tanh(const Value& x) { return tanh(x * (kRootTwoOverPi + kRootTwoOverPi * kGeluCubic * square(x))); }

bool uses_tanh(std::string_view approximate) {
  check(approximate == "none" || approximate == "tanh", "approximate argument must be either none or tanh.");
  return approximate == "tanh";
}

Value gelu(const Value& x, std::string_view approximate) {
  return activation(
      x, [&](const Value& x) { return 0.5 * x * (1 + (uses_tanh(approximate) ? gelu_tanh(x) : erf(x * kRootHalf))); });
}
const Pointwise gelu_op{"gelu", gelu};

Value gelu_backward(const Value& grad, const Value& x, std::string_view approximate) {
  return gradient(grad, x, [&](const Value& g, const Value& x) {
    if (!uses_tanh(approximate)) return 0.5 * g * (1 + erf(x * kRootHalf) + kRootTwoOverPi * x * exp(-0.5 * square(x)));
    const Value t = gelu_tanh(x);
    return 0.5 * g * (1 + t + x * (1 - square(t)) * (kRootTwoOverPi + 3 * kRootTwoOverPi * kGeluCubic * square(x)));
  });
}
const Pointwise gelu_backward_op{"gelu_backward", gelu_backward};

Value softplus(const Value& x, const Number& beta, const Number& limit) {
  return activation(x, [&](const Value& x) {
    const Value z = x * beta;
    return where(z > limit, x, log1p(exp(z)) / beta);
  });
}
const Pointwise softplus_op{"softplus", softplus};

Value softplus_backward(const Value& grad, const Value& x, const Number& beta, const Number& limit) {
  return gradient(grad, x, [&](const Value& g, const Value& x) {
    const Value z = x * beta;
    return where(z > limit, g, g * logistic(z));
  });
}
const Pointwise softplus_backward_op{"softplus_backward", softplus_backward};

Value hardtanh(const Value& x, const Number& low, const Number& high) {
  check(x.dtype() != DType::pred, "Bool inputs not supported for hardtanh");
  check(!is_unsigned(x.dtype()) || (low.integer() >= 0 && high.integer() >= 0),
        "cannot do hardtanh on an unsigned type with negative limits");
  const DType dtype = supported(x.dtype(), is_real_number);
  return clamp(x, checked_input(low, dtype), checked_input(high, dtype));
}
const Pointwise hardtanh_op{"hardtanh", hardtanh};

Value hardtanh_backward(const Value& grad, const Value& x, const Number& low, const Number& high) {
  return gradient(grad, x, [&](const Value& g, const Value& x) { return where((x <= low) | (x >= high), 0, g); });
}
const Pointwise hardtanh_backward_op{"hardtanh_backward", hardtanh_backward};

// Both shrinking functions pass the gradient where x lies outside [-lambda, lambda].
Value outside_band(const Value& y, const Value& x, const Number& lambda) {
  check_dtype(is_floating(x.dtype()), x.dtype());
  return where(abs(x) <= lambda, 0, y);
}
const Pointwise shrink_backward_op{"hardshrink_backward softshrink_backward", outside_band};

Value hardshrink(const Value& x, const Number& lambda) { return outside_band(x, x, lambda); }
const Pointwise hardshrink_op{"hardshrink", hardshrink};

Value softshrink(const Value& x, const Number& lambda) {
  return activation(x, [&](const Value& x) { return x - clamp(x, Number(-lambda.real()), lambda); });
}
const Pointwise softshrink_op{"softshrink", softshrink};

// The CPU keeps exp(-|x|) for its gradient. Ours recomputes that, so XLA drops the buffer once autograd lets go of it.
std::pair<Value, Value> log_sigmoid(const Value& input) {
  const Value x = widen(input.to(supported(input.dtype(), is_floating)));
  const Value decay = exp(-abs(x));
  return {(minimum(x, 0) - log1p(decay)).to(input.dtype()), decay.to(input.dtype())};
}
const Lowering log_sigmoid_op{"log_sigmoid_forward", log_sigmoid};

Value logit(const Value& input, std::optional<double> eps) {
  return activation(input.to(float_result(input.dtype())), [&](const Value& x) {
    const Value p = eps && *eps >= 0 ? where(x < *eps, *eps, minimum(x, 1 - constant(*eps, x.dtype()))) : x;
    return log(p / (1 - p));
  });
}
const Pointwise logit_op{"logit", logit};

Value logit_backward(const Value& grad, const Value& x, std::optional<double> eps) {
  return gradient(grad, x, [&](const Value& g, const Value& x) {
    const bool clamps = eps && *eps >= 0;
    const Value margin = constant(clamps ? *eps : 0, x.dtype());
    return where((x < margin) | (x > 1 - margin), clamps ? 0 : kNotANumber, g / (x * (1 - x)));
  });
}
const Pointwise logit_backward_op{"logit_backward", logit_backward};

// Not x * logistic(x): near -88 the logistic is subnormal, and so 0, where the result is not.
Value silu(const Value& x) { return x / (1 + exp(-x)); }
Value silu_backward(const Value& g, const Value& x) {
  const Value s = logistic(x);
  return g * s * conj(1 + contractible_mul(x, 1 - s));
}

Value mish_gate(const Value& x) { return tanh(log1p(exp(x))); }
Value mish(const Value& x) { return x * mish_gate(x); }
Value mish_backward(const Value& g, const Value& x) {
  const Value gate = mish_gate(x);
  return g * (gate + x * logistic(x) * (1 - square(gate)));
}

Value hardsigmoid(const Value& x) { return clamp(x + 3, 0, 6) / 6; }
Value hardsigmoid_backward(const Value& g, const Value& x) { return where(abs(x) < 3, g / 6, 0); }

Value hardswish(const Value& x) { return x * hardsigmoid(x); }
Value hardswish_backward(const Value& g, const Value& x) {
  return where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g));
}

Value sigmoid_backward(const Value& g, const Value& y) { return g * conj((1 - y) * y); }
Value tanh_backward(const Value& g, const Value& y) { return g * conj(1 - square(y)); }
Value log_sigmoid_backward(const Value& g, const Value& x) { return g * logistic(-x); }

const Pointwise ops_without_parameters[] = {
    {"silu", Unary{silu, is_inexact}},
    {"silu_backward", Binary{silu_backward, is_inexact}},
    {"mish", Unary{mish, is_floating}},
    {"mish_backward", Binary{mish_backward, is_floating}},
    {"hardsigmoid", Unary{hardsigmoid, is_floating}},
    {"hardsigmoid_backward", Binary{hardsigmoid_backward, is_floating}},
    {"hardswish", Unary{hardswish, is_floating}},
    {"hardswish_backward", Binary{hardswish_backward, is_floating}},
    {"sigmoid_backward", Binary{sigmoid_backward, is_inexact}},
    {"tanh_backward", Binary{tanh_backward, is_inexact}},
    {"log_sigmoid_backward", Binary{log_sigmoid_backward, is_floating}},
};

// The two halves of a gated linear unit's input, widened.
struct Halves {
  Halves(const Value& x, int64_t dim) {
    check(x.rank() > 0, "glu does not support 0-dimensional tensors");
    check_dtype(is_floating(x.dtype()), x.dtype());
    const int64_t size = x.size(dim);
    check(size % 2 == 0, "Halving dimension must be even, but dimension ", dim, " is size ", size);
    linear = widen(slice_axis(x, dim, 0, size / 2));
    gating = widen(slice_axis(x, dim, size / 2, size));
  }
  Value linear;
  Value gating;
};

Value glu(const Value& x, int64_t dim) {
  const auto [a, b] = Halves(x, dim);
  return (a * logistic(b)).to(x.dtype());
}
const Lowering glu_op{"glu", glu};

Value glu_backward(const Value& grad, const Value& x, int64_t dim) {
  const auto [a, b] = Halves(x, dim);
  const Value gate = logistic(b);
  const Value passed = widen(grad) * gate;
  return concatenate({passed, passed * a * (1 - gate)}, dim).to(x.dtype());
}
const Lowering glu_backward_op{"glu_backward", glu_backward};

Value glu_jvp(Ignored /*result*/, const Value& x, const Value& dx, int64_t dim) {
  const auto [a, b] = Halves(x, dim);
  const auto [da, db] = Halves(dx, dim);
  const Value gate = logistic(b);
  return (gate * (da + a * (1 - gate) * db)).to(x.dtype());
}
const Lowering glu_jvp_op{"glu_jvp", glu_jvp};

Value glu_backward_jvp(Ignored /*result*/, const Value& grad, const Value& x, const Value& dgrad, const Value& dx,
                       int64_t dim) {
  const auto [a, b] = Halves(x, dim);
  const auto [da, db] = Halves(dx, dim);
  const Value gate = logistic(b);
  const Value dgate = gate * (1 - gate) * db;
  const Value passed = widen(grad) * gate;
  const Value dpassed = widen(dgrad) * gate + widen(grad) * dgate;
  return concatenate({dpassed, (dpassed * a + passed * da) * (1 - gate) - passed * a * dgate}, dim).to(x.dtype());
}
const Lowering glu_backward_jvp_op{"glu_backward_jvp", glu_backward_jvp};

}  // namespace
}  // namespace systolic::ops
