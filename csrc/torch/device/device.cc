#include "torch/device/device.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "runtime/lock.h"
#include "runtime/runtime.h"
#include "torch/device/availability.h"
#include "torch/device/errors.h"
#include "torch/device/generator.h"
#include "torch/device/tensors.h"
#include "torch/device/versions.h"

namespace systolic::glue {
namespace {

// Never destroyed: they hold Python objects.
std::function<void()>* starter = nullptr;
std::function<bool()>* availability = nullptr;
thread_local c10::DeviceIndex current_index = 0;

// Autograd counts devices once, at the process's first backward, and starts a thread for each. That would break
// backward in the forked children of a program that never uses the device, so until first use we report none. A thread
// that touches the device therefore runs its backward passes itself, which loses nothing, since ops only record, and
// gives them the same order every time.
void keep_backward_on_this_thread() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }

// A device runs its work in order, so streams are names for its one queue, and an event is a point in that queue.
struct Event {
  c10::Device device;
  // Only a timed event waits for the device when it is recorded.
  std::optional<std::chrono::steady_clock::time_point> time;
  // The launches before it. Nothing if its work could not be started, and it stands for all that is pending.
  std::optional<runtime::Launches> launches = std::nullopt;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kTpu; }
  c10::DeviceIndex deviceCount() const noexcept override {
    const bool usable = the_runtime().is_started() && !the_runtime().is_in_bad_fork();
    return static_cast<c10::DeviceIndex>(usable ? the_runtime().device_count() : 0);
  }

  c10::Device getDevice() const override { return {kTpu, current_index}; }
  void setDevice(c10::Device device) const override {
    if (device.index() > 0) device.set_index(static_cast<c10::DeviceIndex>(tpu_of(device).index()));
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::DeviceCapability getDeviceCapability(c10::Device) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (int dtype = 0; dtype <= static_cast<int>(DType::c128); ++dtype) {
      const auto bit = static_cast<int>(scalar_type_of(static_cast<DType>(dtype)));
      capability.capability_data.capability_bits |= uint64_t{1} << bit;
    }
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    keep_backward_on_this_thread();
    return stream(device, current_stream(device));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream(device, ++stream_count_); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    keep_backward_on_this_thread();
    return stream(next.device(), std::exchange(current_stream(next.device()), next.id()));
  }
#if __has_include(<ATen/core/GraphImplInterface.h>)
  bool isStreamCapturing(const c10::Stream&) const override { return runtime::Capture::current() != nullptr; }
#endif
  bool queryStream(const c10::Stream& one) const override { return is_idle(one.device()); }
  void synchronizeStream(const c10::Stream& one) const override { synchronize(one.device()); }
  void synchronizeDevice(c10::DeviceIndex index) const override { synchronize({kTpu, index}); }

  void record(void** event, const c10::Stream& one, c10::DeviceIndex, c10::EventFlag flag) const override {
    if (*event == nullptr) *event = new Event{one.device(), {}};
    if (!asks_for_timing(flag)) {
      if (the_runtime().is_started())
        static_cast<Event*>(*event)->launches = translating_errors({}, [&] { return tpu_of(one.device()).start(); });
      return;
    }
    synchronize(one.device());
    static_cast<Event*>(*event)->time = std::chrono::steady_clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override {
    const auto* one = static_cast<const Event*>(event);
    if (one == nullptr || one->time) return true;
    return one->launches ? std::ranges::all_of(*one->launches, &runtime::Outcome::is_ready) : is_idle(one->device);
  }
  void synchronizeEvent(void* event) const override {
    const auto* one = static_cast<const Event*>(event);
    if (one == nullptr || one->time) return;
    if (!one->launches) return synchronize(one->device);
    translating_errors({}, [&] { tpu_of(one->device).wait_for(*one->launches); });
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    const auto start = static_cast<const Event*>(first)->time;
    const auto stop = static_cast<const Event*>(second)->time;
    TORCH_CHECK_VALUE(start && stop, "both events must be created with enable_timing=True and then recorded");
    return std::chrono::duration<double, std::milli>(*stop - *start).count();
  }

 private:
  static c10::DeviceIndex index_of(c10::Device device) { return device.has_index() ? device.index() : current_index; }
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kTpu, index_of(device)}, id);
  }
  static c10::StreamId& current_stream(c10::Device device) {
    thread_local std::array<c10::StreamId, 128> ids{};
    return ids[index_of(device)];
  }
  // A program that never used the device has nothing to wait for, and must not load the plugin by asking.
  static void synchronize(c10::Device device) {
    if (the_runtime().is_started()) translating_errors({}, [&] { tpu_of(device).synchronize(); });
  }
  static bool is_idle(c10::Device device) {
    return !the_runtime().is_started() || translating_errors({}, [&] { return tpu_of(device).poll(); });
  }

  mutable std::atomic<c10::StreamId> stream_count_ = 0;
};

const Guard& guard() {
  static const auto* one = new Guard;
  return *one;
}

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override {
    return the_runtime().is_started() || (availability != nullptr && (*availability)());
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return the_runtime().is_started(); }
  c10::DeviceIndex deviceCount() const override { return guard().deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(c10::DeviceIndex index) const override { guard().setDevice({kTpu, index}); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return guard().exchangeDevice({kTpu, index}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index < 0 ? current_index : index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index < 0 ? current_index : index);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override { return pinned_memory_at(address) != nullptr; }
  c10::Device getDeviceFromPtr(void* address) const override {
    return translating_errors({}, [&] {
      const runtime::Lock lock;
      return c10::Device(kTpu,
                         static_cast<c10::DeviceIndex>(runtime::DeviceStorage::at(address).first->device().index()));
    });
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

runtime::Runtime& the_runtime() {
  static auto* one = new runtime::Runtime;
  return *one;
}

void set_starter(std::function<void()> function) { starter = new std::function<void()>(std::move(function)); }

void set_availability(std::function<bool()> function) { availability = new std::function<bool()>(std::move(function)); }

runtime::Device& tpu_of(c10::Device device) {
  if (!the_runtime().is_started() && starter != nullptr) (*starter)();
  keep_backward_on_this_thread();
  return translating_errors({}, [&]() -> runtime::Device& {
    return the_runtime().device(device.has_index() ? device.index() : current_index);
  });
}

void register_device() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::impl::registerDeviceGuard(kTpu, &guard());
  c10::SetAllocator(kTpu, &device_allocator());
  // It registers itself, and torch.accelerator.empty_host_cache() crashes if none has.
  pinned_allocator();
}

}  // namespace systolic::glue
