// One call of an ATen op, as a lowering sees it. The torch glue implements it over the dispatcher's stack, and so
// no lowering needs a torch header. Lowerings use it through lowering.h and context.h.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base/range_check.h"
#include "ir/kernels.h"
#include "ir/number.h"

namespace systolic::ops {

// An argument of the op's schema, or one item of an argument that is a list.
struct Slot {
  static constexpr int kWhole = -1;
  int argument;
  int item = kWhole;
};

// A place in a generator's stream that no other draw gets.
struct RandomKey {
  uint64_t seed;
  uint64_t offset;
};

class Call {
 public:
  virtual ~Call() = default;

  // True for None and for an undefined tensor.
  virtual bool is_none(Slot slot) const = 0;
  virtual int length(int argument) const = 0;
  virtual Operand operand(Slot slot) = 0;
  virtual Type type(Slot slot) const = 0;
  // A tensor's axes from the largest stride to the smallest.
  virtual Dims memory_order(Slot slot) const = 0;
  virtual Number number(Slot slot) const = 0;
  virtual Dims integers(int argument) const = 0;
  virtual std::string_view string(int argument) const = 0;
  virtual DType dtype(int argument) const = 0;
  virtual RandomKey draw_key(std::optional<int> generator_argument) = 0;

  // Results, in the schema's order. Nothing is visible to the user until the lowering has returned.
  // `memory_order` lists the axes from the largest stride to the smallest; empty leaves it to the op's Strides.
  virtual void give(Value result, const Dims& memory_order) = 0;
  virtual void give(const Number& result) = 0;
  // The next `count` results form one Tensor[].
  virtual void begin_list(size_t count) = 0;
  // With `changes`, the tensor's elements may overlap in memory. See Target::assign_changes().
  virtual void assign(Slot slot, Value value, std::optional<Combiner> changes) = 0;

  virtual void check_later(const Value& values, RangeCheck check) = 0;
  virtual std::vector<int64_t> read_integers(const Value& values) = 0;
  virtual Precision matmul_precision() const = 0;
  virtual DType default_float() const = 0;
};

}  // namespace systolic::ops
