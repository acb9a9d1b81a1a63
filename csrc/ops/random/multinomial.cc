#include "ops/random/draw.h"
#include "ops/reduce/scan.h"
#include "ops/reduce/search.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// Each category arrives after an exponential time whose rate is its weight, and the first to arrive are drawn.
Value first_arrivals(const Value& weights, int64_t count, const Random& random) {
  return top_k(weights / standard_exponential(random.next_state(), weights.type()), count).second;
}

Value independent_draws(const Value& weights, int64_t count, const Random& random) {
  // A parallel sum rounds each total in its own way, which must not open a gap for a category of weight zero.
  const Value totals = cumulative(Combiner::max, where(weights > 0, cumulative(Combiner::add, weights, -1), 0), -1);
  const Type drawn{weights.dtype(), weights.shape().with(weights.rank() - 1, count)};
  return insertion_points(totals, unit_uniform(random, drawn) * amax(totals, {-1}, keep_dims), Side::right);
}

Value multinomial(const Value& input, int64_t count, bool replacement, const Random& random) {
  check(input.rank() == 1 || input.rank() == 2, "prob_dist must be 1 or 2 dim");
  check(is_floating(input.dtype()), "multinomial only supports floating-point dtypes for input, got: ", input.dtype());
  check(count > 0, "cannot sample n_sample <= 0 samples");
  check(replacement || count <= input.size(-1),
        "cannot sample n_sample > prob_dist.size(-1) samples without replacement");
  const Value weights = widen(input);
  require(is_finite(weights) & (weights >= 0), ErrorKind::runtime,
          "probability tensor contains either `inf`, `nan` or element < 0");
  require(amax(weights, {-1}) > 0, ErrorKind::runtime, "invalid multinomial distribution (sum of probabilities <= 0)");
  return (replacement && count > 1 ? independent_draws : first_arrivals)(weights, count, random).to(DType::s64);
}
const Lowering multinomial_op{"multinomial", multinomial};

}  // namespace
}  // namespace systolic::ops
