// The bytes of one cached executable: a line that gives the format, a checksum, the key in full, and the executable.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace systolic::cache {

// A hash of the key and the format. Keys that collide take turns in the file.
std::string entry_name(std::string_view key);

std::string encode_entry(std::string_view key, std::string_view executable);

// Both point into the entry's bytes.
struct Entry {
  std::string_view key;
  std::string_view executable;
};

// Nothing if the entry is of another format. Raises if it is damaged.
std::optional<Entry> decode_entry(std::string_view entry);

}  // namespace systolic::cache
