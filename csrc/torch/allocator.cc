#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "pjrt/description.h"
#include "pjrt/large_blocks.h"
#include "runtime/backend.h"
#include "runtime/lock.h"
#include "torch/device.h"
#include "torch/errors.h"

namespace systolic::glue {
namespace {

using runtime::Cell;
using runtime::Lock;

void free_cell(void* cell) {
  const Lock lock;
  delete static_cast<Cell*>(cell);
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return glue::allocate(queue_of(kTpu), bytes); }

  // PyTorch asks for this only to clone a whole storage.
  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (bytes == 0) return;
    translating_errors({}, [&] {
      const Lock lock;
      Cell::at(to).first->set_contents(Cell::at(from).first->contents());
    });
  }

  bool initialized() override { return runtime::is_started(); }
  // PJRT frees a buffer as soon as nothing holds it, so on a chip there is nothing to release.
  void emptyCache(c10::MempoolId_t) override { pjrt::release_spare_blocks(); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  // "Allocated" is what tensors hold, computed or not. "Reserved" is what is on the device now.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    runtime::Memory& memory = queue_of({kTpu, index}).memory();
    const Lock lock;
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    c10::CachingDeviceAllocator::DeviceStats stats;
    const int64_t peak = memory.peak_bytes = std::max(memory.peak_bytes, memory.storage_bytes);
    for (auto* kind : {&stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes}) {
      (*kind)[kAll] = {.current = memory.storage_bytes, .peak = peak};
    }
    stats.reserved_bytes[kAll] = {.current = std::max<int64_t>(memory.device.buffer_bytes, memory.storage_bytes),
                                  .peak = peak};
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex index) override {
    runtime::Memory& memory = queue_of({kTpu, index}).memory();
    const Lock lock;
    memory.peak_bytes = 0;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const runtime::Memory& memory = queue_of({kTpu, index}).memory();
    // The device's own count includes padding and loaded programs.
    const int64_t in_use =
        std::max<int64_t>(memory.device.buffer_bytes, pjrt::memory_statistics(memory.device)["bytes_in_use"]);
    return {memory.capacity - in_use, memory.capacity};
  }
};

// PJRT stages transfers itself, so pinned memory is ordinary memory that remembers having been asked for.
class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* start = c10::alloc_cpu(bytes);
    const Lock lock;
    if (start != nullptr) sizes()[static_cast<const char*>(start)] = bytes;
    return {start, start, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  // A transfer is done with the host's memory when it returns, and nothing is cached.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  static bool holds(const char* address) {
    const Lock lock;
    const auto after = sizes().upper_bound(address);
    if (after == sizes().begin()) return false;
    const auto& [start, bytes] = *std::prev(after);
    return address < start + bytes;
  }

 private:
  static std::map<const char*, size_t>& sizes() {
    static auto* all = new std::map<const char*, size_t>;
    return *all;
  }
  static void release(void* start) {
    const Lock lock;
    sizes().erase(static_cast<const char*>(start));
    c10::free_cpu(start);
  }
};

}  // namespace

c10::DataPtr allocate(runtime::Queue& queue, size_t bytes) {
  const c10::Device device(kTpu, static_cast<c10::DeviceIndex>(queue.index()));
  if (bytes == 0) return {nullptr, device};
  return translating_errors({}, [&] {
    const Lock lock;
    auto* cell = new Cell(queue, static_cast<int64_t>(bytes));
    return c10::DataPtr(cell->address(), cell, free_cell, device);
  });
}

c10::Allocator& device_allocator() {
  static auto* one = new DeviceAllocator;
  return *one;
}

c10::Allocator& pinned_allocator() {
  static auto* one = [] {
    auto* allocator = new PinnedAllocator;
    at::setHostAllocator(kTpu, allocator);
    return allocator;
  }();
  return *one;
}

bool is_pinned(const void* address) { return PinnedAllocator::holds(static_cast<const char*>(address)); }

}  // namespace systolic::glue
