// Distributions that need a loop to be drawn from, and the gradients of their samples.
#include <numbers>

#include "ops/pointwise/gamma.h"
#include "ops/pointwise/pointwise.h"
#include "ops/random/draw.h"
#include "ops/support/iteration.h"

namespace systolic::ops {
namespace {

// One of many states that share a draw's 2**64 blocks, with 2**48 for each.
Value substate(const Value& state, const Operand& index) {
  return state + index.to(DType::u64) * table(Dims{0, int64_t{1} << 48, 0}, DType::u64);
}

struct Proposal {
  Value sample;
  Value rejected;
};

// Rejection sampling, for the elements that are `wanted`. A proposal may make one draw from each of its two states.
Value first_accepted(const Random& random, const Value& wanted, DType dtype,
                     const std::function<Proposal(const Value&, const Value&)>& propose) {
  // Each round accepts at least 70%, so only parameters such as infinity get this far.
  constexpr int kMostRounds = 64;
  const Value state = random.next_state();
  const auto goes_on = [](const Value& round, const Values& now) { return now[1] & (round < kMostRounds); };
  const auto step = [&](const Value& round, const Values&) {
    const Proposal proposal = propose(substate(state, 2 * round), substate(state, 2 * round + 1));
    return Values{proposal.sample, proposal.rejected};
  };
  return iterate_each({constant(kNotANumber, dtype), wanted}, goes_on, step)[0];
}

// A gamma variate is factor * exp(exponent), which for a small shape can be too small for a float.
struct GammaSample {
  Value factor;
  Value exponent;
};

// Marsaglia and Tsang, "A simple method for generating gamma variables" (2000).
GammaSample draw_gamma(const Value& shape, const Random& random) {
  const Value is_boosted = shape < 1;
  const Value d = shape + is_boosted.to(shape.dtype()) - 1.0 / 3;
  const Value factor = first_accepted(random, shape >= 0, shape.dtype(), [&](const Value& first, const Value& second) {
    const Value z = standard_normal(first, shape.type());
    const Value w = z * rsqrt(9 * d);
    const Value growth = w * (3 + w * (3 + w));
    const Value log_chance = 0.5 * square(z) + d * (3 * log1p(w) - growth);
    return Proposal{d * square(1 + w) * (1 + w), (w <= -1) | (log(open_uniform(second, shape.type())) > log_chance)};
  });
  return {factor, where(is_boosted, log(open_uniform(random.next_state(), shape.type())) / shape, 0)};
}

// Never zero, so that its logarithm is finite.
Value standard_gamma(const Value& shape, const Random& random) {
  const DType dtype = supported(shape.dtype(), is_floating);
  const auto [factor, exponent] = draw_gamma(widen(shape), random);
  return maximum(factor * exp(exponent), smallest_normal(dtype)).to(dtype);
}
const Lowering standard_gamma_op{"_standard_gamma", standard_gamma};

Value dirichlet(const Value& concentration, const Random& random) {
  const DType dtype = supported(concentration.dtype(), is_floating);
  const auto [factor, exponent] = draw_gamma(widen(concentration), random);
  const Value weights = factor * exp(exponent - amax(exponent, {-1}, keep_dims));
  return clamp(weights / sum(weights, {-1}, keep_dims), smallest_normal(dtype), 1 - epsilon(dtype) / 2).to(dtype);
}
const Lowering dirichlet_op{"_sample_dirichlet", dirichlet};

// Counts with a smaller mean are drawn by inversion, the others by transformed rejection.
constexpr double kLargeMean = 10;

// Adds up probabilities until they pass a uniform draw. `ratio(k)` is P(k + 1) / P(k).
Value count_by_inversion(const Random& random, const Value& wanted, const Value& chance_of_zero,
                         const std::function<Value(const Value&)>& ratio) {
  const DType dtype = chance_of_zero.dtype();
  const Value target = unit_uniform(random, chance_of_zero.type());
  // Rounding can leave the total short of the draw for ever.
  const auto goes_on = [&](const Value&, const Values& now) {
    return wanted & (now[2] <= target) & (now[1] > epsilon(dtype) / 64) & (ratio(now[0]) > 0);
  };
  const auto step = [&](const Value&, const Values& now) {
    const Value chance = now[1] * ratio(now[0]);
    return Values{now[0] + 1, chance, now[2] + chance};
  };
  return iterate_each({constant(0, dtype), chance_of_zero, chance_of_zero}, goes_on, step)[0];
}

// The constants of Hörmann's transformed rejection, as his papers of 1993 name them.
struct Hat {
  Value a;
  Value b;
  Value c;
  Value log_height;
};

Value count_by_rejection(const Random& random, const Value& wanted, const Hat& hat, const Operand& most,
                         const std::function<Value(const Value&)>& log_chance) {
  return first_accepted(random, wanted, hat.c.dtype(), [&](const Value& first, const Value& second) {
    const Value u = open_uniform(first, hat.c.type()) - 0.5;
    const Value margin = 0.5 - abs(u);
    const Value k = floor((2 * hat.a / margin + hat.b) * u + hat.c);
    const Value level = log(open_uniform(second, hat.c.type()) / (hat.a / square(margin) + hat.b)) + hat.log_height;
    return Proposal{k, ~((k >= 0) & (k <= most) & (level <= log_chance(k)))};
  });
}

// log(rate * P(k)) for a Poisson variable.
Value log_poisson_weight(const Value& k, const Value& rate) { return log_gamma_kernel(k + 1, rate); }

Value poisson(const Value& input, const Random& random) {
  const Value rate = widen(input.to(supported(input.dtype(), is_floating)));
  require(rate >= 0, ErrorKind::runtime, "invalid Poisson rate, expected rate to be non-negative");
  const Value is_large = rate >= kLargeMean;
  const Value b = 0.931 + 2.53 * sqrt(rate);
  const Hat hat{-0.059 + 0.02483 * b, b, rate + 0.43, log(rate) + log(1.1239 + 1.1328 / (b - 3.4))};
  const Value large =
      count_by_rejection(random, is_large, hat, kInfinity, [&](const Value& k) { return log_poisson_weight(k, rate); });
  const Value small = count_by_inversion(random, ~is_large, exp(-rate), [&](const Value& k) { return rate / (k + 1); });
  return where(is_large, large, small).to(input.dtype());
}
const Lowering poisson_op{"poisson", poisson};

// Counts the rarer of the two outcomes.
Value binomial(const Value& count, const Value& probability, const Random& random) {
  check_value(is_floating(count.dtype()),
              "binomial only supports floating-point dtypes for count, got: ", count.dtype());
  check_value(is_floating(probability.dtype()),
              "binomial only supports floating-point dtypes for prob, got: ", probability.dtype());
  check(count.dtype() == probability.dtype(), "Found dtype ", probability.dtype(), " but expected ", count.dtype());
  const Value n = maximum(widen(count), 0);
  const Value p = maximum(minimum(widen(probability), 1 - widen(probability)), 0);
  const Value mean = n * p;
  const Value is_large = mean >= kLargeMean;
  // Up to a constant: two Poisson counts, given their sum, are binomial.
  const auto log_chance = [&](const Value& k) {
    return log_poisson_weight(k, mean) + log_poisson_weight(n - k, n - mean);
  };
  const Value spread = sqrt(mean * (1 - p));
  const Value b = 1.15 + 2.53 * spread;
  const Hat hat{-0.0873 + 0.0248 * b + 0.01 * p, b, mean + 0.5,
                log((2.83 + 5.1 / b) * spread) + log_chance(floor(mean + p))};
  const Value large = count_by_rejection(random, is_large, hat, n, log_chance);
  const Value small = count_by_inversion(random, ~is_large, exp(n * log1p(-p)),
                                         [&](const Value& k) { return (n - k) * p / ((k + 1) * (1 - p)); });
  const Value rarer = where(is_nan(mean), mean, where(is_large, large, small));
  return where(probability > 0.5, n - rarer, rarer).to(count.dtype());
}
const Lowering binomial_op{"binomial", binomial};

// A log-concave density seen from a sample y. `derivative(s)` is the density's derivative by a parameter at y + s, over
// the density at y. The slope and the curvature are those of its logarithm at y.
struct DensityAround {
  Value slope;
  Value curvature;
  std::function<Value(const Value& s)> derivative;
};

// How fast y moves with the parameter while its quantile stays: the integral of `derivative` over the tail that
// does not hold the mode, by the double exponential rule.
Value quantile_velocity(const DensityAround& density) {
  constexpr int kNodes = 128;
  constexpr double kFirst = -3;
  constexpr double kSpacing = 3.0 / 64;
  const Value width =
      where(density.slope > 0, -1, full_like(density.slope, 1)) / (abs(density.slope) + sqrt(density.curvature));
  return for_loop(kNodes, {zeros_like(width)}, [&](const Value& node, const Values& total) {
    const Value t = kFirst + kSpacing * node.to(width.dtype());
    const Value s = width * exp(std::numbers::pi / 2 * sinh(t));
    return Values{total[0] + density.derivative(s) * s * (kSpacing * std::numbers::pi / 2 * cosh(t))};
  })[0];
}

// With y = log(x).
Value gamma_gradient(const Value& shape, const Value& x) {
  const Value score = log(x) - digamma(shape);
  const auto derivative = [&](const Value& s) { return (score + s) * exp(shape * s - x * expm1(s)); };
  return where(eq(x, 0), 0, x * quantile_velocity({shape - x, x, derivative}));
}
const Pointwise gamma_gradient_op{"_standard_gamma_grad", Binary{gamma_gradient, is_floating}};

// log(q + p * exp(s)) where p + q = 1.
Value log_mixture(const Value& p, const Value& q, const Value& s) {
  const Value change = p * expm1(s);
  const Value shift = maximum(s, 0);
  return where(abs(change) < 0.5, log1p(change), shift + log(q * exp(-shift) + p * exp(s - shift)));
}

// Of a beta variate, over 1 - x, with y = logit(x).
Value dirichlet_gradient(const Value& sample, const Value& concentration, const Value& sum) {
  const auto formula = [](const Value& x, const Value& alpha, const Value& total) {
    const Value score = log(x) - digamma(alpha) + digamma(total);
    const auto derivative = [&](const Value& s) {
      const Value log_growth = -log_mixture(1 - x, x, -s);
      return (score + log_growth) * exp(alpha * log_growth - (total - alpha) * log_mixture(x, 1 - x, s));
    };
    return where(eq(x, 0), 0, x * quantile_velocity({alpha - total * x, total * x * (1 - x), derivative}));
  };
  return computed_as(supported(sample.dtype(), is_floating), formula, sample, concentration, sum);
}
const Pointwise dirichlet_gradient_op{"_dirichlet_grad", dirichlet_gradient};

}  // namespace
}  // namespace systolic::ops
