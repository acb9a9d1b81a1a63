// The pieces of MLIR text that the printer puts together.
#pragma once

#include <span>
#include <string>

#include "base/type.h"

namespace systolic::syntax {

// tensor<4x8xf32>
std::string tensor(const Type& type);
// [0, 1]
std::string list(const Dims& values);
// array<i64: 0, 1>
std::string array(const Dims& values);
// dense<[[0, 1], [2, 3]]> : tensor<2x2xi64>, from the values row by row.
std::string matrix(const Dims& values, int64_t columns);
// A constant from its elements' bits. Floats are written in hex, which loses nothing.
std::string dense(const Type& type, std::span<const int64_t> bits);
// A string literal that holds any bytes as text.
std::string quoted(std::string_view text);

template <class Items, class Format>
std::string joined(const Items& items, Format format) {
  std::string out;
  for (const auto& item : items) {
    if (!out.empty()) out += ", ";
    out += format(item);
  }
  return out;
}

}  // namespace systolic::syntax
