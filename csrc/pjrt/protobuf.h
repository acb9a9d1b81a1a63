#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace systolic::pjrt {

// Writes protobuf's wire format. PJRT takes a few small messages, which is no reason to link protobuf.
class Message {
 public:
  Message& integer(int field, int64_t value) { return key(field, 0).varint(value); }
  Message& real(int field, double value) {
    key(field, 1);
    for (int byte = 0; byte < 8; ++byte) bytes_ += static_cast<char>(std::bit_cast<uint64_t>(value) >> 8 * byte);
    return *this;
  }
  Message& string(int field, std::string_view value) {
    key(field, 2).varint(value.size()).bytes_ += value;
    return *this;
  }
  Message& message(int field, const Message& value) { return string(field, value.bytes_); }
  const std::string& bytes() const { return bytes_; }

 private:
  Message& key(int field, int wire_type) { return varint(field << 3 | wire_type); }
  Message& varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_ += static_cast<char>(value | 0x80);
    bytes_ += static_cast<char>(value);
    return *this;
  }

  std::string bytes_;
};

// Reads one level of it. The bytes must outlive it.
class MessageReader {
 public:
  explicit MessageReader(std::string_view bytes) : bytes_(bytes) {}

  std::vector<MessageReader> messages(int field) const {
    std::vector<MessageReader> found;
    visit(field, [](int64_t) {}, [&](std::string_view bytes) { found.emplace_back(bytes); });
    return found;
  }
  // Packed or not.
  std::vector<int64_t> integers(int field) const {
    std::vector<int64_t> found;
    const auto add = [&](int64_t value) { found.push_back(value); };
    visit(field, add, [&](std::string_view packed) {
      while (!packed.empty()) add(take_varint(packed));
    });
    return found;
  }

 private:
  static int64_t take_varint(std::string_view& bytes) {
    uint64_t value = 0;
    for (int shift = 0; !bytes.empty() && shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(bytes.front());
      bytes.remove_prefix(1);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    return static_cast<int64_t>(value);
  }

  void visit(int field, const auto& on_integer, const auto& on_bytes) const {
    for (std::string_view rest = bytes_; !rest.empty();) {
      const int64_t key = take_varint(rest);
      if (key % 8 == 0) {
        if (const int64_t value = take_varint(rest); key / 8 == field) on_integer(value);
        continue;
      }
      const size_t size = key % 8 == 2 ? take_varint(rest) : key % 8 == 1 ? 8 : 4;
      const std::string_view bytes = rest.substr(0, size);
      if (key / 8 == field) on_bytes(bytes);
      rest.remove_prefix(bytes.size());
    }
  }

  std::string_view bytes_;
};

}  // namespace systolic::pjrt
