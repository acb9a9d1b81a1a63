#pragma once

#include <ATen/core/ivalue.h>

#include "ops/support/call.h"
#include "runtime/runtime.h"

namespace systolic::glue {

// What torch.tpu.precision() asks for, which takes the place of torch.set_float32_matmul_precision.
void override_precision(std::optional<Precision> precision);
Precision current_precision();

// One element of a CPU tensor that has at most one dimension.
Number element_of(const at::TensorBase& host, int64_t index);

// An op's arguments on the dispatcher's stack, and the results that its lowering has given. It needs the Lock, and
// lets go of it while it waits for integers.
class StackCall final : public ops::Call {
 public:
  StackCall(const runtime::Lock& lock, std::string_view name, c10::ArrayRef<c10::IValue> arguments,
            runtime::Device& tpu)
      : lock_(lock), name_(name), arguments_(arguments), tpu_(tpu) {}

  struct Result {
    // Which of the schema's results it is, and which item if that is a list.
    ops::Slot slot;
    Value value;
    Dims memory_order;
    std::optional<Number> number;
  };
  struct Update {
    ops::Slot slot;
    Value value;
    std::optional<Combiner> changes;
  };

  c10::SmallVector<Result, 3> results;
  std::vector<Update> updates;
  runtime::Checks checks;

  // Makes the results and updates depend on the checks.
  void guard_results();

  const c10::IValue& at(ops::Slot slot) const;
  // Raises unless the tensor is on this op's device.
  const at::Tensor& device_tensor(ops::Slot slot) const;

  bool is_none(ops::Slot slot) const override;
  int length(int argument) const override;
  Operand operand(ops::Slot slot) override;
  Type type(ops::Slot slot) const override;
  Dims memory_order(ops::Slot slot) const override;
  Number number(ops::Slot slot) const override;
  Dims integers(int argument) const override;
  std::string_view string(int argument) const override { return arguments_[argument].toStringView(); }
  DType dtype(int argument) const override;
  ops::RandomKey draw_key(std::optional<int> generator_argument) override;

  void give(Value result, const Dims& memory_order) override {
    results.push_back({next_slot(), std::move(result), memory_order, {}});
  }
  void give(const Number& result) override { results.push_back({next_slot(), {}, {}, result}); }
  void begin_list(size_t count) override;
  void assign(ops::Slot slot, Value value, std::optional<Combiner> changes) override {
    updates.push_back({slot, std::move(value), changes});
  }

  void check_later(const Value& values, RangeCheck check) override;
  std::vector<int64_t> read_integers(const Value& values) override;
  Precision matmul_precision() const override { return current_precision(); }
  DType default_float() const override;

 private:
  ops::Slot next_slot();

  const runtime::Lock& lock_;
  const uint64_t first_serial_ = next_serial();
  std::string_view name_;
  c10::ArrayRef<c10::IValue> arguments_;
  runtime::Device& tpu_;
  int next_result_ = 0;
  int next_item_ = 0;
  int list_length_ = 0;
};

}  // namespace systolic::glue
