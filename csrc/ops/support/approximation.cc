#include "ops/support/approximation.h"

#include <cmath>
#include <numbers>

#include "ir/elementwise.h"

namespace systolic::ops {

Value polynomial(const Value& x, const std::vector<double>& coefficients) {
  Value total = constant(coefficients.back(), x.dtype());
  for (size_t k = coefficients.size() - 1; k-- > 0;) total = total * x + coefficients[k];
  return total;
}

ChebyshevSeries::ChebyshevSeries(double low, double high, const std::function<long double(long double)>& function)
    : low_(low), high_(high) {
  constexpr int kNodes = 40;
  std::vector<long double> sums(kNodes);
  for (int node = 0; node < kNodes; ++node) {
    const long double angle = std::numbers::pi_v<long double> * (node + 0.5L) / kNodes;
    const long double value = function(low + (high - low) * (1 + std::cos(angle)) / 2);
    for (int k = 0; k < kNodes; ++k) sums[k] += value * std::cos(k * angle) * (k == 0 ? 1 : 2) / kNodes;
  }
  coefficients_.assign(sums.begin(), sums.end());
}

// Clenshaw's recurrence.
Value ChebyshevSeries::operator()(const Value& x) const {
  const double negligible = (std::abs(coefficients_[0]) + std::abs(coefficients_[1])) * epsilon(x.dtype()) / 16;
  size_t last = coefficients_.size() - 1;
  while (last > 1 && std::abs(coefficients_[last]) < negligible) --last;
  const Value t = (x - (low_ + high_) / 2) * (2 / (high_ - low_));
  const Value twice = t + t;
  Value current = constant(coefficients_[last], x.dtype());
  Value previous = constant(0, x.dtype());
  for (size_t k = last - 1; k > 0; --k)
    previous = std::exchange(current, twice * current - previous + coefficients_[k]);
  return t * current - previous + coefficients_[0];
}

}  // namespace systolic::ops
