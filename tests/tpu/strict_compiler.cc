// Answers the calls that compile for a topology, so that the code around the TPU compiler is tested without libtpu.
// Its answers say nothing about TPUs:
//   - programs, flops and bytes are the CPU plugin's;
//   - every fusion and product is said to take 1000 cycles;
//   - a device has 31 GiB, or 95 if it is a v5p;
//   - it refuses two forms that libtpu is known to refuse, and nothing else.
#include <algorithm>
#include <array>
#include <map>
#include <sstream>

#include "strict_plugin.h"

namespace strict {
namespace {

struct Topology {
  PJRT_Client* client;
  PJRT_DeviceDescription* description;
};

auto& memory_limits = *new std::map<const PJRT_DeviceDescription*, PJRT_NamedValue>;
// The CPU plugin's executable only points into the loaded one that it came from.
auto& owners = *new std::map<PJRT_Executable*, PJRT_LoadedExecutable*>;

const Topology& topology_of(const PJRT_TopologyDescription* handle) {
  return *reinterpret_cast<const Topology*>(handle);
}

PJRT_NamedValue named(std::string_view name, int64_t value) {
  return {.struct_size = PJRT_NamedValue_STRUCT_SIZE,
          .name = name.data(),
          .name_size = name.size(),
          .type = PJRT_NamedValue_kInt64,
          .int64_value = value,
          .value_size = 1};
}

// Takes a name such as "v6e:2x4", whose sides are powers of two.
PJRT_Error* create_topology(PJRT_TopologyDescription_Create_Args* args) {
  const std::string name(args->topology_name, args->topology_name_size);
  int64_t devices = name.starts_with("tpu7x") ? 2 : 1;
  std::istringstream sides(name.substr(name.find(':') + 1));
  for (int64_t side = 0; sides >> side; sides.ignore()) devices *= side;
  if ((devices & (devices - 1)) != 0) return failure(PJRT_Error_Code_INVALID_ARGUMENT, "no topology " + name);

  const PJRT_NamedValue count = named("cpu_device_count", devices);
  PJRT_Client* client = INNER(PJRT_Client_Create, .create_options = &count, .num_options = 1).client;
  PJRT_Device* device = INNER(PJRT_Client_Devices, .client = client).devices[0];
  PJRT_DeviceDescription* description = INNER(PJRT_Device_GetDescription, .device = device).device_description;
  LOCKED;
  memory_limits[description] = named("device_memory_bytes_limit", int64_t{name.starts_with("v5p") ? 95 : 31} << 30);
  args->topology = reinterpret_cast<PJRT_TopologyDescription*>(new Topology{client, description});
  return nullptr;
}

PJRT_Error* destroy_topology(PJRT_TopologyDescription_Destroy_Args* args) {
  const Topology* topology = &topology_of(args->topology);
  INNER(PJRT_Client_Destroy, .client = topology->client);
  LOCKED;
  memory_limits.erase(topology->description);
  delete topology;
  return nullptr;
}

// Field numbers are those of compile_options.proto.
std::string options_for_cpu(std::string_view options) {
  constexpr uint64_t kOverrides = 7;
  std::string kept;
  for (const Field& field : fields_of(options)) {
    if (field.number != kOverrides || !fields_of(field.contents)[0].contents.starts_with("xla_tpu_")) {
      kept += field.whole;
    }
  }
  // The code never runs, so LLVM need not improve it.
  const std::string integer_zero{3 << 3, 0};
  return kept +
         sized_field(kOverrides, sized_field(1, "xla_backend_optimization_level") + sized_field(2, integer_zero));
}

PJRT_Error* compile(PJRT_Compile_Args* args) {
  constexpr std::array kRefused{std::pair("stablehlo.dot_general", "xi64>"),
                                std::pair("stablehlo.fft", "complex<f64>")};
  std::istringstream lines(std::string(args->program->code, args->program->code_size));
  for (std::string line; std::getline(lines, line);) {
    for (const auto& [op, type] : kRefused) {
      if (line.find(op) != std::string::npos && line.find(type) != std::string::npos) {
        return failure(PJRT_Error_Code_UNIMPLEMENTED, "the strict plugin refuses" + line);
      }
    }
  }
  const std::string options = options_for_cpu({args->compile_options, args->compile_options_size});
  PJRT_Client_Compile_Args request{.struct_size = sizeof(request),
                                   .client = topology_of(args->topology).client,
                                   .program = args->program,
                                   .compile_options = options.data(),
                                   .compile_options_size = options.size()};
  if (PJRT_Error* error = inner->PJRT_Client_Compile(&request)) return error;
  args->executable = INNER(PJRT_LoadedExecutable_GetExecutable, .loaded_executable = request.executable).executable;
  LOCKED;
  owners[args->executable] = request.executable;
  return nullptr;
}

PJRT_Error* destroy_executable(PJRT_Executable_Destroy_Args* args) {
  LOCKED;
  const auto owner = owners.extract(args->executable);
  PJRT_Error* error = inner->PJRT_Executable_Destroy(args);
  if (owner) INNER(PJRT_LoadedExecutable_Destroy, .executable = owner.mapped());
  return error;
}

// Field numbers are those of hlo.proto.
std::string with_cycles(std::string_view module_with_config) {
  enum : uint8_t { kModule = 1, kComputations = 3, kInstructions = 2, kOpcode = 2, kBackendConfig = 43 };
  const auto instruction = [](std::string_view own) {
    const bool works = std::ranges::any_of(fields_of(own), [](const Field& field) {
      return field.number == kOpcode && (field.contents == "fusion" || field.contents == "dot");
    });
    return std::string(own) + (works ? sized_field(kBackendConfig, R"({"estimated_cycles":"1000"})") : "");
  };
  const auto computation = [&](std::string_view own) { return with_each(own, kInstructions, instruction); };
  const auto module = [&](std::string_view own) { return with_each(own, kComputations, computation); };
  return with_each(module_with_config, kModule, module);
}

// A call with no room for the code asks for its size.
PJRT_Error* optimized_program(PJRT_Executable_OptimizedProgram_Args* args) {
  PJRT_Program own{.struct_size = PJRT_Program_STRUCT_SIZE};
  INNER(PJRT_Executable_OptimizedProgram, .executable = args->executable, .program = &own);
  std::string code(own.code_size, '\0');
  own.code = code.data();
  INNER(PJRT_Executable_OptimizedProgram, .executable = args->executable, .program = &own);
  code = with_named_shardings(with_cycles(code));
  PJRT_Program& theirs = *args->program;
  if (theirs.code != nullptr) {
    if (theirs.code_size < code.size())
      return failure(PJRT_Error_Code_INVALID_ARGUMENT, "too little room for the code");
    std::ranges::copy(code, theirs.code);
  }
  theirs.code_size = code.size();
  theirs.format = own.format;
  theirs.format_size = own.format_size;
  return nullptr;
}

}  // namespace

void serve_compiler(PJRT_Api& api) {
  api.PJRT_TopologyDescription_Create = create_topology;
  api.PJRT_TopologyDescription_Destroy = destroy_topology;
  api.PJRT_TopologyDescription_GetDeviceDescriptions =
      [](PJRT_TopologyDescription_GetDeviceDescriptions_Args* args) -> PJRT_Error* {
    args->descriptions = &topology_of(args->topology).description;
    args->num_descriptions = 1;
    return nullptr;
  };
  api.PJRT_DeviceDescription_Attributes = [](PJRT_DeviceDescription_Attributes_Args* args) -> PJRT_Error* {
    LOCKED;
    if (!memory_limits.contains(args->device_description)) return inner->PJRT_DeviceDescription_Attributes(args);
    args->attributes = &memory_limits[args->device_description];
    args->num_attributes = 1;
    return nullptr;
  };
  api.PJRT_Compile = compile;
  api.PJRT_Executable_Destroy = destroy_executable;
  api.PJRT_Executable_OptimizedProgram = optimized_program;
}

}  // namespace strict
