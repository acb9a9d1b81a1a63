// Smooth functions as polynomials. The host fits one from the function's definition, in long double, whatever the data;
// the program evaluates as many of its terms as the dtype can tell apart.
#pragma once

#include <functional>
#include <vector>

#include "ir/value.h"

namespace systolic::ops {

// coefficients[0] + coefficients[1] * x + ...
Value polynomial(const Value& x, const std::vector<double>& coefficients);

// Interpolates at Chebyshev's nodes, so the function is never asked for its value at either end.
class ChebyshevSeries {
 public:
  ChebyshevSeries(double low, double high, const std::function<long double(long double)>& function);

  // Meaningless outside [low, high].
  Value operator()(const Value& x) const;

 private:
  double low_;
  double high_;
  std::vector<double> coefficients_;
};

}  // namespace systolic::ops
