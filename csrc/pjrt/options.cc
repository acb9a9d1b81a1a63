#include "pjrt/options.h"

#include <array>

#include "pjrt/protobuf.h"

namespace systolic::pjrt {
namespace {

// Field numbers, from xla/pjrt/proto/compile_options.proto and xla/xla_data.proto.
enum : uint8_t { kTupled = 2, kBuildOptions = 3, kPortable = 4, kOverrides = 7 };
enum : uint8_t {
  kDeviceOrdinal = 1,
  kReplicas = 4,
  kPartitions = 5,
  kSpmd = 6,
  kAssignment = 9,
  kShardsOutputs = 12,
  kShardy = 19,
  kOptimizationLevel = 24,
  kMemoryFittingLevel = 25
};
enum : uint8_t { kReplicaCount = 1, kComputationCount = 2, kComputationDevices = 3 };
enum : uint8_t { kDeviceIds = 1 };
enum : uint8_t { kString = 1, kBool = 2, kInteger = 3, kDouble = 4 };
enum : uint8_t { kMapKey = 1, kMapValue = 2 };

constexpr std::array kEfforts{std::pair("xla_optimization_level", kOptimizationLevel),
                              std::pair("xla_memory_fitting_level", kMemoryFittingLevel)};

Message override_message(const OptionValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return Message().integer(kBool, *flag ? 1 : 0);
  if (const auto* integer = std::get_if<int64_t>(&value)) return Message().integer(kInteger, *integer);
  if (const auto* real = std::get_if<double>(&value)) return Message().real(kDouble, *real);
  return Message().string(kString, std::get<std::string>(value));
}

Message assignment_message(const std::vector<int64_t>& ids) {
  Message devices;
  for (const int64_t id : ids) devices.integer(kDeviceIds, id);
  return Message()
      .integer(kReplicaCount, std::ssize(ids))
      .integer(kComputationCount, 1)
      .message(kComputationDevices, devices);
}

Message partitions_message(const std::vector<int64_t>& ids) {
  Message assignment = Message().integer(kReplicaCount, 1).integer(kComputationCount, std::ssize(ids));
  for (const int64_t id : ids) assignment.message(kComputationDevices, Message().integer(kDeviceIds, id));
  return assignment;
}

}  // namespace

std::string CompileOptions::serialize() const {
  Message options;
  if (tuples_arguments) options.integer(kTupled, 1);
  // Left out, the counts would arrive as 0, and the ordinal as a choice of device 0.
  const int64_t replicas = std::max<int64_t>(std::ssize(replica_devices), 1);
  Message build = Message().integer(kDeviceOrdinal, -1).integer(kReplicas, replicas);
  build.integer(kPartitions, std::max<int64_t>(std::ssize(partition_devices), 1));
  if (!partition_devices.empty()) {
    build.integer(kSpmd, 1).integer(kShardy, 1).integer(kShardsOutputs, 1);
    build.message(kAssignment, partitions_message(partition_devices));
  }
  if (!replica_devices.empty()) build.message(kAssignment, assignment_message(replica_devices));
  // Users name these as flags, but they are fields of their own.
  Options flags = overrides;
  for (const auto& [name, field] : kEfforts) {
    if (const auto level = flags.extract(name)) build.integer(field, std::get<int64_t>(level.mapped()));
  }
  options.message(kBuildOptions, build);
  options.integer(kPortable, replica_devices.empty() && partition_devices.empty() ? 1 : 0);
  // A debug_options message would replace all of XLA's defaults; overrides change only what they name.
  for (const auto& [name, value] : flags) {
    options.message(kOverrides, Message().string(kMapKey, name).message(kMapValue, override_message(value)));
  }
  return options.bytes();
}

}  // namespace systolic::pjrt
