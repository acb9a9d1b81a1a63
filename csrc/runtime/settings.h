#pragma once

#include <atomic>
#include <cstdint>

namespace systolic::runtime {

enum class EagerMode : uint8_t {
  defer_and_fuse,
  // Each op is a program of its own.
  defer_never,
  // And the host waits for it, so that an error is raised at the op's own line.
  defer_never_and_launch_blocking,
};

// A Runtime's switches. The package sets them from the environment and from torch.tpu; the core reads no variable.
struct Settings {
  std::atomic<EagerMode> eager_mode = EagerMode::defer_and_fuse;
  std::atomic<bool> check_indices = true;
  std::atomic<bool> forbid_fallback = false;
  std::atomic<bool> size_buckets = true;
  // See pjrt/cpu_imports.h. It is read when the plugin is loaded.
  std::atomic<bool> patches_cpu_plugin = true;
  // A rank has one device, but scripts written for CUDA call it by their LOCAL_RANK. That index then means device 0.
  std::atomic<int> local_rank = 0;
};

}  // namespace systolic::runtime
