#pragma once

#include <cstdint>
#include <string>

#include "base/error.h"

namespace systolic {

// A condition on data: every element of an integer array lies in [low, high].
struct RangeCheck {
  int64_t low;
  int64_t high;
  ErrorKind kind;
  // The message is `before`, the element that does not, and `after`; or `before` alone if not `names_value`.
  std::string before;
  std::string after;
  bool names_value;

  std::string message(int64_t element) const { return text(before, names_value ? text(element) : "", after); }
};

}  // namespace systolic
