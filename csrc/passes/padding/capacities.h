// How far each varying size is rounded up.
#pragma once

#include <set>

#include "passes/padding/sized_program.h"

namespace systolic::padding {

// By symbol, the next power of two. A size that has grown gets at least `least_capacity`.
std::vector<int64_t> buckets_of(const Symbols& symbols, int64_t least_capacity);

// Sizes that vary independently, as a recommender's bags do, would need a program for each combination of their
// buckets. Once a form shows too many, each size instead gets room for the largest that it has been.
class BucketChooser {
 public:
  std::vector<int64_t> choose(const Symbols& symbols, int64_t least_capacity);

 private:
  bool has_too_many_combinations() const;

  std::set<std::vector<int64_t>> seen_;
  bool is_crowded_ = false;
  std::vector<int64_t> roomy_;
};

}  // namespace systolic::padding
