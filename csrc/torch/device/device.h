// The device as PyTorch knows it.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include <functional>

#include "base/late_memory.h"
#include "runtime/runtime.h"

namespace systolic::glue {

inline constexpr c10::DeviceType kTpu = c10::DeviceType::PrivateUse1;

// The process's Runtime. It is never destroyed: tensors are freed until the very end of the process, and TPU clients
// have been known to crash in their destructors.
runtime::Runtime& the_runtime();

// `starter` must start that. It is Python code, so it is run without the Lock.
void set_starter(std::function<void()> starter);

// The runtime's side of a device, or of the current one if it has no index. Loads the plugin if this is the first use.
runtime::Device& tpu_of(c10::Device device);

// Tells PyTorch about the guard, hooks and allocator. Not left to static initialisers: registering hooks twice aborts
// the process, so the package first makes sure that no other backend has done so.
void register_device();

c10::Allocator& device_allocator();
c10::DataPtr allocate(runtime::Device& tpu, size_t bytes);
c10::Allocator& pinned_allocator();
// Null for memory that is not pinned.
std::shared_ptr<LateMemory> pinned_memory_at(const void* address);

}  // namespace systolic::glue
