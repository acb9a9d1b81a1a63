#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/small_vector.h"

namespace systolic {

// Sizes, strides, or a list of axes.
using Dims = SmallVector<int64_t, 6>;

int64_t product(const Dims& sizes);
// start, start + 1, ..., stop - 1.
Dims range(int64_t start, int64_t stop);
inline Dims range(int64_t stop) { return range(0, stop); }
// values[i] for each i of `indices`.
Dims pick(const Dims& values, const Dims& indices);
// The axes below `rank` that are not in `axes`, ascending.
Dims other_axes(int64_t rank, const Dims& axes);
Dims inverse_permutation(const Dims& permutation);
Dims contiguous_strides(const Dims& sizes);
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

enum class DType : uint8_t {
  pred,
  u8,
  u16,
  u32,
  u64,
  s8,
  s16,
  s32,
  s64,
  f8e4m3fn,
  f8e5m2,
  f16,
  bf16,
  f32,
  f64,
  c64,
  c128
};

inline bool is_unsigned(DType t) { return t >= DType::u8 && t <= DType::u64; }
inline bool is_signed_integer(DType t) { return t >= DType::s8 && t <= DType::s64; }
inline bool is_integer(DType t) { return t >= DType::u8 && t <= DType::s64; }
inline bool is_floating(DType t) { return t >= DType::f8e4m3fn && t <= DType::f64; }
inline bool is_narrow_float(DType t) { return t >= DType::f8e4m3fn && t <= DType::bf16; }
inline bool is_complex(DType t) { return t >= DType::c64; }
// Floating or complex.
inline bool is_inexact(DType t) { return t >= DType::f8e4m3fn; }

int64_t byte_width(DType dtype);
// The name that PyTorch users know: "float32".
std::string_view torch_name(DType dtype);
// "f32"
std::string_view mlir_name(DType dtype);
// The type of a complex number's parts; any other type is returned as it is.
DType real_type(DType dtype);
DType complex_type(DType dtype);
DType unsigned_type(int64_t bytes);
DType signed_type(int64_t bytes);
// What the CPU computes in: float32 for the narrower floats.
inline DType compute_type(DType t) { return is_narrow_float(t) ? DType::f32 : t; }
// torch.promote_types.
DType promote_types(DType a, DType b);

struct Type {
  DType dtype = DType::f32;
  Dims shape;

  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t numel() const { return product(shape); }
  int64_t bytes() const { return numel() * byte_width(dtype); }
  friend bool operator==(const Type&, const Type&) = default;
};

// How these read in an error message: "[4, 8]", "float32", "float32[4, 8]".
void append_text(std::string& out, const Dims& dims);
void append_text(std::string& out, DType dtype);
void append_text(std::string& out, const Type& type);

}  // namespace systolic
