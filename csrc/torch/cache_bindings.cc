// How programs are compiled, and where they are kept.
#include <csignal>

#include "runtime/backend.h"
#include "runtime/cache/slot.h"
#include "runtime/executables.h"
#include "runtime/lock.h"
#include "runtime/long_wait.h"
#include "torch/bindings.h"

namespace systolic::glue {
namespace {

namespace cache = runtime::cache;

std::pair<int64_t, int64_t> as_pair(cache::Usage usage) { return {usage.entries, usage.bytes}; }

// It takes over the socket.
void configure(const std::string& folder, int64_t most_bytes, const std::string& machine, std::optional<int> socket,
               const std::string& shared_name) {
  const auto shared = socket ? std::make_shared<cache::SharedTier>(cache::File(*socket)) : nullptr;
  cache::configure({folder, most_bytes, machine, shared, shared_name});
}

void set_compiler_options(const pjrt::Options& options) {
  const runtime::Lock lock;
  runtime::set_custom_options(options);
}

void start_preloading(const std::string& command) { cache::start_preloading(runtime::client(), command); }

void finish_preloading() { runtime::run_and_wait("loading a program from the cache", cache::finish_preloading); }

void finish_sharing() { runtime::run_and_wait("uploading programs to the shared cache", cache::finish_sharing); }

// A handler of the program's own may use the device, or want the step to end first, so it runs after the compile.
bool sigint_raises() {
  if (Py_IsInitialized() == 0) return false;
  const pybind11::gil_scoped_acquire gil;
  const auto signal = pybind11::module_::import("_signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

const Bindings compiles{[](pybind11::module_& module) {
  runtime::set_interrupt_question(sigint_raises);
  module.def("plugin_fingerprint", [] { return runtime::client().fingerprint(); });
  module.def("configure_cache", &configure);
  module.def("start_preloading", &start_preloading);
  module.def("finish_preloading", &finish_preloading, WithoutGil());
  module.def("finish_sharing", &finish_sharing, WithoutGil());
  module.def("set_compiler_options", &set_compiler_options, WithoutGil());
  module.def("cache_usage", [](const std::string& folder) { return as_pair(cache::Folder(folder).usage()); });
  module.def("prune_cache", [](const std::string& folder, int64_t most_bytes, double most_idle_seconds) {
    return as_pair(cache::Folder(folder).prune(most_bytes, most_idle_seconds));
  });
}};

}  // namespace
}  // namespace systolic::glue
