#pragma once

#include <concepts>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace systolic {

// Which Python exception an error becomes.
enum class ErrorKind : uint8_t { runtime, index, value, type, not_implemented, zero_division, out_of_memory, linalg };

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

inline void append_text(std::string& out, std::string_view part) { out += part; }
void append_text(std::string& out, double number);
template <std::integral Integer>
void append_text(std::string& out, Integer number) {
  out += std::to_string(number);
}

// Joins its arguments. A type joins in by overloading append_text.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string out;
  (append_text(out, parts), ...);
  return out;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, text(parts...));
}

// Each raises the exception that it is named after (`check`: RuntimeError). The message is built only on failure.
template <class... Parts>
void check(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorKind::runtime, parts...);
}
template <class... Parts>
void check_index(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorKind::index, parts...);
}
template <class... Parts>
void check_value(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorKind::value, parts...);
}
template <class... Parts>
void check_type(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorKind::type, parts...);
}
template <class... Parts>
void check_implemented(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorKind::not_implemented, parts...);
}

// One line on stderr, under the package's name.
void notify(std::string_view message) noexcept;

}  // namespace systolic
