#include "pjrt/description.h"

#include "pjrt/plugin.h"

namespace systolic::pjrt {

Attributes describe(const Plugin& plugin, PJRT_DeviceDescription* description) {
  const auto own = PJRT_CALL(plugin, PJRT_DeviceDescription_Attributes, .device_description = description);
  Attributes all = to_attributes(own.attributes, own.num_attributes);
  const auto kind = PJRT_CALL(plugin, PJRT_DeviceDescription_Kind, .device_description = description);
  all["kind"] = std::string(kind.device_kind, kind.device_kind_size);
  all["id"] = int64_t{PJRT_CALL(plugin, PJRT_DeviceDescription_Id, .device_description = description).id};
  all["process_index"] =
      int64_t{PJRT_CALL(plugin, PJRT_DeviceDescription_ProcessIndex, .device_description = description).process_index};
  return all;
}

Attributes describe(const Device& device) {
  const Plugin& plugin = *device.plugin;
  return describe(plugin, PJRT_CALL(plugin, PJRT_Device_GetDescription, .device = device.raw).device_description);
}

std::map<std::string, int64_t> memory_statistics(const Device& device) {
  const auto reply = PJRT_CALL_IF_IMPLEMENTED(*device.plugin, PJRT_Device_MemoryStats, .device = device.raw);
  if (!reply) return {};
  const PJRT_Device_MemoryStats_Args& stats = *reply;
  std::map<std::string, int64_t> all{{"bytes_in_use", stats.bytes_in_use}};
#define SYSTOLIC_ADD(name) \
  if (stats.name##_is_set) all[#name] = stats.name
  SYSTOLIC_ADD(peak_bytes_in_use);
  SYSTOLIC_ADD(num_allocs);
  SYSTOLIC_ADD(largest_alloc_size);
  SYSTOLIC_ADD(bytes_limit);
  SYSTOLIC_ADD(bytes_reserved);
  SYSTOLIC_ADD(peak_bytes_reserved);
  SYSTOLIC_ADD(largest_free_block_bytes);
#undef SYSTOLIC_ADD
  return all;
}

}  // namespace systolic::pjrt
