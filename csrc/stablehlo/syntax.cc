#include "stablehlo/syntax.h"

#include <array>
#include <cinttypes>
#include <cstdio>

#include "base/error.h"

namespace systolic::syntax {
namespace {

std::string hex(uint64_t bits, int64_t bytes) {
  std::array<char, 24> digits{};
  std::snprintf(digits.data(), digits.size(), "%0*" PRIX64, static_cast<int>(2 * bytes), bits);
  return digits.data();
}

std::string element(DType dtype, int64_t bits) {
  if (dtype == DType::pred) return bits != 0 ? "true" : "false";
  if (is_floating(dtype)) return "0x" + hex(bits, byte_width(dtype));
  if (is_unsigned(dtype)) return text(static_cast<uint64_t>(bits));
  const int64_t unused_bits = 64 - 8 * byte_width(dtype);
  return text(bits << unused_bits >> unused_bits);
}

std::string numbers(const Dims& values) {
  return joined(values, [](int64_t value) { return text(value); });
}

}  // namespace

std::string tensor(const Type& type) {
  std::string out = "tensor<";
  for (const int64_t size : type.shape) out += text(size, "x");
  return text(out, mlir_name(type.dtype), ">");
}

std::string list(const Dims& values) { return text(values); }

std::string array(const Dims& values) { return values.empty() ? "array<i64>" : "array<i64: " + numbers(values) + ">"; }

std::string matrix(const Dims& values, int64_t columns) {
  const int64_t rows = std::ssize(values) / columns;
  const std::string body = joined(
      range(rows), [&](int64_t row) { return list(std::span<const int64_t>(values.data() + row * columns, columns)); });
  return text("dense<", rows == 0 ? "" : "[" + body + "]", "> : ", tensor({DType::s64, {rows, columns}}));
}

std::string dense(const Type& type, std::span<const int64_t> bits) {
  const std::string body = joined(bits, [&](int64_t one) { return element(type.dtype, one); });
  return text("dense<", type.shape.empty() ? body : "[" + body + "]", "> : ", tensor(type));
}

std::string quoted(std::string_view text) {
  std::string out = "\"";
  for (const char letter : text) {
    const bool plain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
    out += plain ? std::string(1, letter) : "\\" + hex(static_cast<unsigned char>(letter), 1);
  }
  return out + "\"";
}

}  // namespace systolic::syntax
