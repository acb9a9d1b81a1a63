// A buffer that has a size but no data, for a dry run.
#pragma once

#include "pjrt/client.h"

namespace systolic::pjrt {

// The part of all devices' `buffer_bytes` that takes no memory.
inline std::atomic<int64_t> placeholder_bytes = 0;

inline std::shared_ptr<Buffer> placeholder(const Device& device, const Type& type) {
  placeholder_bytes += type.bytes();
  return {new Buffer(device, nullptr, type), [](const Buffer* buffer) {
            placeholder_bytes -= buffer->type().bytes();
            delete buffer;
          }};
}

inline bool is_placeholder(const Buffer& buffer) { return buffer.raw() == nullptr; }

// What reading one, or launching with one, raises.
constexpr std::string_view kPlaceholderError =
    "this tensor was made or changed in a dry plan, which never computed it; make it again";

}  // namespace systolic::pjrt
