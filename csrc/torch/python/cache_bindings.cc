// How programs are compiled, and where they are kept.
#include "base/waiting.h"
#include "torch/device/device.h"
#include "torch/python/bindings.h"

namespace systolic::glue {
namespace {

std::pair<int64_t, int64_t> as_pair(cache::Usage usage) { return {usage.entries, usage.bytes}; }

// It takes over the socket.
void configure(const std::string& folder, int64_t most_bytes, const std::string& machine, std::optional<int> socket,
               const std::string& shared_name) {
  const auto shared = socket ? std::make_shared<cache::SharedTier>(cache::File(*socket)) : nullptr;
  the_runtime().cache.configure({folder, most_bytes, machine, shared, shared_name});
}

void start_preloading(const std::string& command) {
  the_runtime().cache.start_preloading(*the_runtime().target().client, command);
}

void finish_preloading() {
  wait_for(run_in_background([] { the_runtime().cache.finish_preloading(); }), "loading a program from the cache");
}

void finish_sharing() {
  wait_for(run_in_background([] { the_runtime().cache.finish_sharing(); }), "uploading programs to the shared cache");
}

const Bindings compiles{[](pybind11::module_& module) {
  module.def("plugin_fingerprint", [] { return the_runtime().target().client->fingerprint(); });
  module.def("configure_cache", &configure);
  module.def("start_preloading", &start_preloading);
  module.def("finish_preloading", &finish_preloading, WithoutGil());
  module.def("finish_sharing", &finish_sharing, WithoutGil());
  module.def("set_compiler_options", [](const pjrt::Options& flags) { the_runtime().set_flags(flags); }, WithoutGil());
  module.def("cache_usage", [](const std::string& folder) { return as_pair(cache::Folder(folder).usage()); });
  module.def("prune_cache", [](const std::string& folder, int64_t most_bytes, double most_idle_seconds) {
    return as_pair(cache::Folder(folder).prune(most_bytes, most_idle_seconds));
  });
}};

}  // namespace
}  // namespace systolic::glue
