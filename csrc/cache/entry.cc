#include "cache/entry.h"

#include <charconv>

#include "base/digest.h"
#include "base/error.h"

namespace systolic::cache {
namespace {

constexpr std::string_view kMagic = "torch-systolic executable ";
constexpr std::string_view kVersion = "1\n";

// Removes `prefix` if `bytes` start with it.
bool take(std::string_view& bytes, std::string_view prefix) {
  if (!bytes.starts_with(prefix)) return false;
  bytes.remove_prefix(prefix.size());
  return true;
}

}  // namespace

std::string entry_name(std::string_view key) { return hex_digest(text(kVersion, digest(key))); }

std::string encode_entry(std::string_view key, std::string_view executable) {
  const std::string body = text(key.size(), "\n", key, executable);
  return text(kMagic, kVersion, hex_digest(body), "\n", body);
}

std::optional<Entry> decode_entry(std::string_view entry) {
  check(take(entry, kMagic), "it does not start as an entry does");
  if (!take(entry, kVersion)) return std::nullopt;
  const std::string_view body = entry.substr(entry.find('\n') + 1);
  check(take(entry, hex_digest(body) + "\n"), "its checksum is wrong");
  size_t key_size = 0;
  std::from_chars(entry.data(), entry.data() + entry.size(), key_size);
  check(take(entry, text(key_size, "\n")) && key_size <= entry.size(), "it has no key");
  return Entry{entry.substr(0, key_size), entry.substr(key_size)};
}

}  // namespace systolic::cache
