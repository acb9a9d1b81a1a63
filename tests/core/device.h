#pragma once

#include <vector>

#include "runtime/runtime.h"
#include "runtime/transfers.h"

namespace systolic::testing {

// A Runtime of the test's own, on the CPU plugin.
class TestDevice {
 public:
  TestDevice() { runtime.start(CPU_PLUGIN, {}); }
  TestDevice(const TestDevice&) = delete;
  TestDevice& operator=(const TestDevice&) = delete;
  ~TestDevice() { device().finish(); }

  runtime::Device& device() { return runtime.device(0); }

  Value upload(const std::vector<int32_t>& numbers, const Dims& shape) {
    const Type type{DType::s32, shape};
    return buffer_value(type, runtime::upload(device(), type, numbers.data(), /*is_weight=*/false));
  }

  std::vector<int32_t> read(const Value& value) {
    std::vector<int32_t> numbers(value.numel());
    const runtime::Lock lock;
    const runtime::Computed computed = device().compute(lock, value);
    lock.while_released([&] { device().read(computed, numbers.data()); });
    return numbers;
  }

  runtime::Runtime runtime;
};

inline TestDevice& shared_device() {
  static auto* one = new TestDevice;
  return *one;
}

inline Value on_device(const std::vector<int32_t>& numbers, const Dims& shape) {
  return shared_device().upload(numbers, shape);
}

inline std::vector<int32_t> on_host(const Value& value) { return shared_device().read(value); }

}  // namespace systolic::testing
