// What the two halves of the strict plugin share: the chip in strict_plugin.cc, and the compiler in strict_compiler.cc.
#pragma once

#include <pjrt_c_api.h>

#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace strict {

// XLA's CPU plugin.
inline const PJRT_Api* inner;
inline std::recursive_mutex mutex;
#define LOCKED const std::scoped_lock lock(strict::mutex)
#define INNER(function, ...)                                        \
  [&] {                                                             \
    function##_Args call{.struct_size = sizeof(call), __VA_ARGS__}; \
    if (strict::inner->function(&call) != nullptr) std::abort();    \
    return call;                                                    \
  }()

PJRT_Error* failure(PJRT_Error_Code code, const std::string& message);

void serve_compiler(PJRT_Api& api);

// Of a protobuf message. The views are into the message's bytes.
struct Field {
  uint64_t number;
  uint64_t integer;
  std::string_view contents;
  // With its key and size.
  std::string_view whole;
};

inline std::vector<Field> fields_of(std::string_view message) {
  const auto varint = [&] {
    uint64_t value = 0;
    for (int shift = 0, more = 1; more != 0; shift += 7, message.remove_prefix(1)) {
      value |= static_cast<uint64_t>(message[0] & 0x7f) << shift;
      more = message[0] & 0x80;
    }
    return value;
  };
  enum : uint8_t { kVarint = 0, kEightBytes = 1, kSized = 2, kFourBytes = 5 };
  std::vector<Field> fields;
  while (!message.empty()) {
    const std::string_view start = message;
    const uint64_t key = varint();
    const uint64_t kind = key & 7;
    const uint64_t integer = kind == kVarint ? varint() : 0;
    uint64_t size = kind == kSized ? varint() : 0;
    if (kind == kEightBytes) size = 8;
    if (kind == kFourBytes) size = 4;
    const std::string_view contents = message.substr(0, size);
    message.remove_prefix(size);
    fields.push_back({key >> 3, integer, contents, start.substr(0, start.size() - message.size())});
  }
  return fields;
}

}  // namespace strict
