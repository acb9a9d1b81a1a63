#pragma once

#include <string_view>

#include "ir/program.h"

namespace systolic {

// A module with collectives lists its replicas' devices under this name, so that its text can be compiled by itself.
inline constexpr std::string_view kDevicesAttribute = "systolic.devices";

// What compile options depend on.
struct ModuleInterface {
  size_t argument_count;
  // Empty for a module that runs alone.
  Dims replica_devices;
  // Empty for one that is not partitioned.
  Dims partition_devices = {};
};

ModuleInterface interface_of(const Program& program);
// For a module that is handed over as text, which need not be one of ours.
ModuleInterface interface_of(std::string_view stablehlo);

}  // namespace systolic
