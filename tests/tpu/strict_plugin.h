// What the strict plugin's parts share: the chip in strict_plugin.cc, the compiler in strict_compiler.cc, and the
// forms of replies in strict_replies.cc.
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
void serve_replies(PJRT_Api& api);
// With its results' shardings in the form that libtpu gives.
std::string with_named_shardings(std::string_view module_with_config);

// Of a protobuf message. The views are into the message's bytes.
struct Field {
  uint64_t number;
  uint64_t integer;
  std::string_view contents;
  // With its key and size.
  std::string_view whole;
};

inline uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0, more = 1; more != 0; shift += 7, bytes.remove_prefix(1)) {
    value |= static_cast<uint64_t>(bytes[0] & 0x7f) << shift;
    more = bytes[0] & 0x80;
  }
  return value;
}

inline std::vector<Field> fields_of(std::string_view message) {
  enum : uint8_t { kVarint = 0, kEightBytes = 1, kSized = 2, kFourBytes = 5 };
  std::vector<Field> fields;
  while (!message.empty()) {
    const std::string_view start = message;
    const uint64_t key = take_varint(message);
    const uint64_t kind = key & 7;
    const uint64_t integer = kind == kVarint ? take_varint(message) : 0;
    uint64_t size = kind == kSized ? take_varint(message) : 0;
    if (kind == kEightBytes) size = 8;
    if (kind == kFourBytes) size = 4;
    const std::string_view contents = message.substr(0, size);
    message.remove_prefix(size);
    fields.push_back({key >> 3, integer, contents, start.substr(0, start.size() - message.size())});
  }
  return fields;
}

inline std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

inline std::string sized_field(uint64_t number, std::string_view contents) {
  return (varint((number << 3) | 2) + varint(contents.size())).append(contents);
}

// The message with `change` applied to the contents of each field of that number.
inline std::string with_each(std::string_view message, uint64_t number, const auto& change) {
  std::string changed;
  for (const Field& field : fields_of(message)) {
    changed += field.number == number ? sized_field(number, change(field.contents)) : std::string(field.whole);
  }
  return changed;
}

}  // namespace strict
