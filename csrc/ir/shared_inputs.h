#pragma once

#include <map>

#include "ir/value.h"

namespace systolic {

// While one of these lives, input() gives equal numbers the same node. That suits one op over a list of tensors, whose
// numbers are equal by design. Over unrelated ops it would make the program depend on coincidences of value.
class SharedInputs {
 public:
  SharedInputs() : outer_(std::exchange(Builder::current().shared_inputs, this)) {}
  SharedInputs(const SharedInputs&) = delete;
  SharedInputs& operator=(const SharedInputs&) = delete;
  ~SharedInputs() { Builder::current().shared_inputs = outer_; }

  // Where the input with these bits is kept, undefined at first. Null while nothing is shared.
  static Value* find(DType dtype, int64_t bits) {
    SharedInputs* innermost = Builder::current().shared_inputs;
    return innermost == nullptr ? nullptr : &innermost->inputs_[{dtype, bits}];
  }

 private:
  SharedInputs* outer_;
  std::map<std::pair<DType, int64_t>, Value> inputs_;
};

}  // namespace systolic
