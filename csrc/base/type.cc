#include "base/type.h"

#include <array>

#include "base/error.h"

namespace systolic {
namespace {

struct DTypeFacts {
  std::string_view name;
  std::string_view mlir_name;
  int64_t bytes;
};

constexpr std::array<DTypeFacts, 17> kFacts{{
    {"bool", "i1", 1},
    {"uint8", "ui8", 1},
    {"uint16", "ui16", 2},
    {"uint32", "ui32", 4},
    {"uint64", "ui64", 8},
    {"int8", "i8", 1},
    {"int16", "i16", 2},
    {"int32", "i32", 4},
    {"int64", "i64", 8},
    {"float8_e4m3fn", "f8E4M3FN", 1},
    {"float8_e5m2", "f8E5M2", 1},
    {"float16", "f16", 2},
    {"bfloat16", "bf16", 2},
    {"float32", "f32", 4},
    {"float64", "f64", 8},
    {"complex64", "complex<f32>", 8},
    {"complex128", "complex<f64>", 16},
}};

}  // namespace

int64_t product(const Dims& sizes) {
  int64_t result = 1;
  bool overflow = false;
  for (const int64_t size : sizes) overflow |= __builtin_mul_overflow(result, size, &result);
  check(!overflow || sizes.contains(0), "a tensor of sizes ", sizes, " has more than 2**63 elements");
  return result;
}

Dims range(int64_t start, int64_t stop) {
  Dims result;
  for (int64_t i = start; i < stop; ++i) result.push_back(i);
  return result;
}

Dims pick(const Dims& values, const Dims& indices) {
  Dims result;
  for (const int64_t i : indices) {
    check_index(0 <= i && i < std::ssize(values), "dimension ", i, " is out of range for sizes ", values);
    result.push_back(values[i]);
  }
  return result;
}

Dims other_axes(int64_t rank, const Dims& axes) {
  Dims result;
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (!axes.contains(axis)) result.push_back(axis);
  }
  return result;
}

Dims inverse_permutation(const Dims& permutation) {
  Dims result = permutation;
  for (int64_t i = 0; i < std::ssize(permutation); ++i) result[permutation[i]] = i;
  return result;
}

Dims contiguous_strides(const Dims& sizes) {
  Dims strides = sizes;
  int64_t stride = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    strides[i] = stride;
    stride *= std::max<int64_t>(sizes[i], 1);
  }
  return strides;
}

int64_t byte_width(DType dtype) { return kFacts[static_cast<size_t>(dtype)].bytes; }

std::string_view mlir_name(DType dtype) { return kFacts[static_cast<size_t>(dtype)].mlir_name; }

std::string_view torch_name(DType dtype) { return kFacts[static_cast<size_t>(dtype)].name; }

DType real_type(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::c64 ? DType::f32 : DType::f64;
}

DType complex_type(DType dtype) { return real_type(dtype) == DType::f64 ? DType::c128 : DType::c64; }

DType unsigned_type(int64_t bytes) {
  if (bytes <= 2) return bytes == 1 ? DType::u8 : DType::u16;
  return bytes == 4 ? DType::u32 : DType::u64;
}

DType signed_type(int64_t bytes) {
  if (bytes <= 2) return bytes == 1 ? DType::s8 : DType::s16;
  return bytes == 4 ? DType::s32 : DType::s64;
}

DType promote_types(DType a, DType b) {
  if (a == b) return a;
  const auto [low, high] = std::minmax(a, b);
  const auto is_float8 = [](DType t) { return is_floating(t) && byte_width(t) == 1; };
  const auto is_wide_unsigned = [](DType t) { return is_unsigned(t) && t != DType::u8; };
  const bool unpromotable =
      is_float8(a) || is_float8(b) || ((is_wide_unsigned(a) || is_wide_unsigned(b)) && !is_inexact(high));
  check(!unpromotable, a, " and ", b, " have no common type; convert one of them with .to()");
  if (low == DType::u8 && high == DType::s8) return DType::s16;
  if (low == DType::f16 && high == DType::bf16) return DType::f32;
  if (low == DType::f64 && high == DType::c64) return DType::c128;
  return high;
}

void append_text(std::string& out, const Dims& dims) {
  out += '[';
  for (size_t i = 0; i < dims.size(); ++i) out += (i == 0 ? "" : ", ") + std::to_string(dims[i]);
  out += ']';
}

void append_text(std::string& out, DType dtype) { out += torch_name(dtype); }

void append_text(std::string& out, const Type& type) {
  append_text(out, type.dtype);
  append_text(out, type.shape);
}

}  // namespace systolic
