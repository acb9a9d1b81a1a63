#pragma once

#include "base/type.h"

namespace systolic {

// A place in a row-major array on the host. No start means its first element.
template <class Byte>
struct BoxAt {
  Byte* array;
  Dims shape;
  Dims start = {};
};

// Copies a box of elements from one such array to another.
void copy_box(const Type& box, const BoxAt<const char>& from, const BoxAt<char>& to);

}  // namespace systolic
