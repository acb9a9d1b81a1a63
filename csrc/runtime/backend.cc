#include "runtime/backend.h"

#include "pjrt/cpu_imports.h"
#include "pjrt/plugin.h"
#include "runtime/lock.h"
#include "runtime/queue.h"
#include "runtime/ranks.h"
#include "runtime/settings.h"
#include "runtime/stats.h"

// The objects here are never destroyed: tensors are freed until the very end of the process, and TPU clients have
// been known to crash in their destructors.
namespace systolic::runtime {
namespace {

struct Backend {
  explicit Backend(const BackendChoice& choice) : plugin(choice.plugin_path), client(plugin, choice.client_options) {
    if (client.platform() == "cpu") platform = Platform::cpu;
    if (platform == Platform::cpu) {
      pjrt::manage_large_blocks(plugin);
      pjrt::hide_kernels_from_unwinder(plugin);
    }
    if (client.platform() == "tpu") platform = Platform::tpu;
    for (const pjrt::Device& device : client.devices()) queues.emplace_back(device, static_cast<int>(queues.size()));
  }

  pjrt::Plugin plugin;
  pjrt::Client client;
  Platform platform = Platform::other;
  std::deque<Queue> queues;
};

std::atomic<Backend*> started = nullptr;
std::atomic<int> local_rank = 0;

Backend& backend() {
  check(is_started(), "the tpu device has not been initialised; call torch.tpu.init()");
  check(!pjrt::is_forked_child(),
        "the tpu device cannot be used in a process forked after the device was first used. Keep tensors on the CPU in "
        "DataLoader workers, or start processes with the 'spawn' method");
  return *started.load();
}

}  // namespace

void start(const BackendChoice& choice) {
  const Lock lock;
  if (!is_started()) started = new Backend(choice);
}

bool is_started() { return started.load() != nullptr; }

bool is_in_bad_fork() { return is_started() && pjrt::is_forked_child(); }

const pjrt::Client& client() { return backend().client; }

Platform platform() { return backend().platform; }

int device_count() { return static_cast<int>(backend().queues.size()); }

void set_local_rank(int index) { local_rank = index; }

Queue& queue(int device) {
  std::deque<Queue>& queues = backend().queues;
  if (queues.size() == 1 && device == local_rank) return queues[0];
  check(0 <= device && device < std::ssize(queues), "there is no device tpu:", device, "; this process has ",
        queues.size(),
        platform() == Platform::cpu ? " (TORCH_TPU_CPU_DEVICES sets how many the CPU plugin makes)" : "");
  return queues[device];
}

Settings& settings() {
  static auto* all = new Settings;
  return *all;
}

Stats& stats() {
  static auto* all = new Stats;
  return *all;
}

}  // namespace systolic::runtime
