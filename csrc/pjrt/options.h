#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace systolic::pjrt {

// XLA is strict about types: a bool sent as the string "true" does not parse.
using OptionValue = std::variant<bool, int64_t, double, std::string>;
using Options = std::map<std::string, OptionValue>;

struct CompileOptions {
  // XLA's flags by name. One that the plugin does not know fails the compile.
  Options overrides;
  // The executable takes one tuple. `main` and the launch stay flat, and the plugin packs it.
  bool tuples_arguments = false;
  // The ids of the devices that run it together. Empty for a program that runs on any one device.
  std::vector<int64_t> replica_devices = {};
  // Or else those that Shardy partitions it over.
  std::vector<int64_t> partition_devices = {};

  // As xla.CompileOptionsProto.
  std::string serialize() const;
};

}  // namespace systolic::pjrt
