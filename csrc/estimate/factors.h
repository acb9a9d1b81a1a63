// Which dimensions of an op's arrays run together, and so are split together on a mesh. Shardy calls them factors.
#pragma once

#include "estimate/dataflow.h"

namespace systolic::estimate {

inline constexpr int64_t kNoFactor = -1;

// Each list has the factor of each dimension of one array. A factor that no result has is summed over.
struct Factors {
  std::vector<Dims> operands;
  std::vector<Dims> results;
};

// For any step but a loop, a branch or a result.
Factors factors_of(const Dataflow& flow, size_t position);

}  // namespace systolic::estimate
