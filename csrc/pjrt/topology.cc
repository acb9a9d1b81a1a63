#include "pjrt/topology.h"

#include <mutex>

#include "pjrt/client.h"
#include "pjrt/description.h"
#include "pjrt/plugin.h"

namespace systolic::pjrt {
namespace {

// A plugin may be initialised only once, however many topologies use it.
const Plugin& plugin_at(const std::string& path) {
  static std::mutex mutex;
  static auto* all = new std::map<std::string, Plugin>;
  const std::scoped_lock lock(mutex);
  return all->try_emplace(path, path).first->second;
}

PJRT_TopologyDescription* create(const Plugin& plugin, const std::string& name, const Options& options) {
  const std::vector<PJRT_NamedValue> named = to_named_values(options);
  return PJRT_CALL(plugin, PJRT_TopologyDescription_Create, .topology_name = name.data(),
                   .topology_name_size = name.size(), .create_options = named.data(), .num_options = named.size())
      .topology;
}

}  // namespace

Topology::Topology(const std::string& plugin_path, const std::string& name, const Options& options)
    : plugin_(plugin_at(plugin_path)), raw_(create(plugin_, name, options)) {}

Topology::~Topology() {
  if (is_forked_child()) return;
  PJRT_CALL_OR_WARN(plugin_, PJRT_TopologyDescription_Destroy, .topology = raw_)
}

Attributes Topology::device_attributes() const {
  const auto found = PJRT_CALL(plugin_, PJRT_TopologyDescription_GetDeviceDescriptions, .topology = raw_);
  check(found.num_descriptions > 0, "the topology has no device");
  return describe(plugin_, found.descriptions[0]);
}

Analysis Topology::compile(std::string_view stablehlo, std::string_view options) const {
  const PJRT_Program program = mlir_program(stablehlo);
  const auto compiled = PJRT_CALL(plugin_, PJRT_Compile, .topology = raw_, .program = &program,
                                  .compile_options = options.data(), .compile_options_size = options.size());
  const Handle<PJRT_Executable> executable(compiled.executable, {&plugin_});
  const auto memory = PJRT_CALL(plugin_, PJRT_Executable_GetCompiledMemoryStats, .executable = executable.get());
  const auto costs = PJRT_CALL(plugin_, PJRT_Executable_GetCostAnalysis, .executable = executable.get());
  return {{{"argument", memory.argument_size_in_bytes},
           {"output", memory.output_size_in_bytes},
           {"alias", memory.alias_size_in_bytes},
           {"temp", memory.temp_size_in_bytes},
           {"code", memory.generated_code_size_in_bytes},
           {"peak", memory.peak_memory_in_bytes}},
          to_attributes(costs.properties, costs.num_properties),
          optimized_program(plugin_, executable.get())};
}

}  // namespace systolic::pjrt
