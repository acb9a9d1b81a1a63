// The replies in which libtpu differs from the CPU plugin, and wrong ones that a test asks for. Its variables:
//   STRICT_TOPOLOGY  what the client's topology serializes as. Without it, the plugin has no such call
//   STRICT_FAULT     one of the names that is_faulty() is asked below. It is read at each call
#include <algorithm>

#include "strict_plugin.h"

namespace strict {
namespace {

// The plugin as the other files have made it.
PJRT_Api sound;

bool is_faulty(std::string_view name) {
  const char* chosen = std::getenv("STRICT_FAULT");
  return chosen != nullptr && chosen == name;
}

std::string integer_field(uint64_t number, uint64_t value) { return varint(number << 3) + varint(value); }

// Field numbers are those of xla_data.proto. Each side of the grid of tiles becomes an axis of the mesh.
std::string named_form(std::string_view sharding) {
  enum : uint8_t { kTiles = 3, kDevices = 4, kMembers = 5, kReplicatesLast = 6, kIotaSizes = 9, kIotaOrder = 10 };
  enum : uint8_t { kNamed = 14, kMesh = 2, kDimensions = 3, kUnreducedAxes = 5 };
  std::string mesh;
  std::string iota;
  std::vector<std::string> dimensions;
  for (const Field& field : fields_of(sharding)) {
    if (field.number == kMembers) return with_each(sharding, kMembers, named_form);
    if (field.number == kDevices) mesh += sized_field(2, field.contents);
    if (field.number == kIotaSizes) iota += sized_field(1, field.contents);
    if (field.number == kIotaOrder) iota += sized_field(2, field.contents);
    if (field.number == kReplicatesLast) dimensions.pop_back();
    for (std::string_view sides = field.number == kTiles ? field.contents : ""; !sides.empty();) {
      const uint64_t side = take_varint(sides);
      mesh += sized_field(1, sized_field(1, "axis" + std::to_string(dimensions.size())) + integer_field(2, side));
      dimensions.push_back(side > 1 ? sized_field(1, integer_field(1, dimensions.size())) : "");
    }
  }
  if (dimensions.empty() || is_faulty("replicated")) return "";
  std::string named = sized_field(kMesh, mesh + (iota.empty() ? "" : sized_field(3, iota)));
  for (const std::string& dimension : dimensions) named += sized_field(kDimensions, dimension);
  return sized_field(kNamed, named + (is_faulty("unreduced") ? sized_field(kUnreducedAxes, "") : ""));
}

void serve_topology(PJRT_Api& api) {
  api.PJRT_TopologyDescription_Serialize = [](PJRT_TopologyDescription_Serialize_Args* args) -> PJRT_Error* {
    args->serialized_bytes = std::getenv("STRICT_TOPOLOGY");
    if (args->serialized_bytes == nullptr) return failure(PJRT_Error_Code_UNIMPLEMENTED, "no topology is set");
    args->serialized_bytes_size = std::string_view(args->serialized_bytes).size();
    args->serialized_topology_deleter = [](PJRT_SerializedTopology*) {};
    return nullptr;
  };
}

void serve_faults(PJRT_Api& api) {
  api.PJRT_Client_Compile = [](PJRT_Client_Compile_Args* args) {
    // To XLA's own check, this is what a plugin with one more field sees.
    if (is_faulty("larger struct")) args->struct_size -= sizeof(void*);
    return is_faulty("larger struct") ? inner->PJRT_Client_Compile(args) : sound.PJRT_Client_Compile(args);
  };
  api.PJRT_Device_MemoryStats = [](PJRT_Device_MemoryStats_Args* args) {
    if (is_faulty("no statistics")) return failure(PJRT_Error_Code_UNIMPLEMENTED, "no statistics are kept");
    if (is_faulty("statistics")) return failure(PJRT_Error_Code_INTERNAL, "the statistics are broken");
    return sound.PJRT_Device_MemoryStats(args);
  };
  api.PJRT_Executable_GetCompiledMemoryStats = [](PJRT_Executable_GetCompiledMemoryStats_Args* args) {
    if (is_faulty("sizes")) return failure(PJRT_Error_Code_INTERNAL, "the sizes are broken");
    return sound.PJRT_Executable_GetCompiledMemoryStats(args);
  };
  api.PJRT_DeviceDescription_Attributes = [](PJRT_DeviceDescription_Attributes_Args* args) -> PJRT_Error* {
    if (!is_faulty("attribute")) return sound.PJRT_DeviceDescription_Attributes(args);
    static const PJRT_NamedValue coords{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                                        .name = "coords",
                                        .name_size = 6,
                                        .type = static_cast<PJRT_NamedValue_Type>(PJRT_NamedValue_kBool + 1)};
    args->attributes = &coords;
    args->num_attributes = 1;
    return nullptr;
  };
  api.PJRT_Buffer_CopyToDevice = [](PJRT_Buffer_CopyToDevice_Args* args) {
    return is_faulty("no buffer") ? nullptr : sound.PJRT_Buffer_CopyToDevice(args);
  };
}

}  // namespace

std::string with_named_shardings(std::string_view module_with_config) {
  enum : uint8_t { kModule = 1, kOutputSharding = 12 };
  return with_each(module_with_config, kModule,
                   [](std::string_view module) { return with_each(module, kOutputSharding, named_form); });
}

void serve_replies(PJRT_Api& api) {
  sound = api;
  serve_topology(api);
  serve_faults(api);
}

}  // namespace strict
