#include "runtime/float_tests.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "ir/attributes.h"

namespace systolic::runtime::float_tests {
namespace {

using integers::Elements;
using integers::Grid;

bool is_readable(DType dtype) { return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f64; }

int64_t widened(uint64_t bits, DType dtype) {
  const auto narrow = static_cast<uint32_t>(dtype == DType::bf16 ? bits << 16 : bits);
  const double number = dtype == DType::f64 ? std::bit_cast<double>(bits) : std::bit_cast<float>(narrow);
  return std::bit_cast<int64_t>(std::abs(number) < smallest_normal(dtype) ? 0 : number);
}

// A number reaches a comparison with bfloat16 as a float32.
bool is_exact(const Value& conversion) {
  const Value from = conversion.input(0);
  if (byte_width(conversion.dtype()) >= byte_width(from.dtype())) return true;
  return from.op() == Op::number && from.dtype() == DType::f32 &&
         (from.as<attributes::Literal>().bits[0] & 0xffff) == 0;
}

bool holds(Comparison comparison, double a, double b) {
  switch (comparison) {
    case Comparison::eq: return a == b;
    case Comparison::ne: return a != b;
    case Comparison::lt: return a < b;
    case Comparison::le: return a <= b;
    case Comparison::gt: return a > b;
    case Comparison::ge: return a >= b;
  }
  return false;
}

}  // namespace

Grid grid_of(const Type& type, const char* bytes) {
  Elements elements(type.numel());
  const int64_t width = byte_width(type.dtype);
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, bytes + i * width, width);
    elements[i] = widened(bits, type.dtype);
  }
  return integers::dense(std::move(elements), type.shape);
}

bool can_evaluate(const Value& node) {
  const auto reads_floats = [&] { return is_readable(node.input(0).dtype()); };
  switch (node.op()) {
    case Op::compare: return reads_floats() && !node.as<attributes::Compare>().is_total_order;
    case Op::is_finite:
    case Op::abs: return reads_floats();
    case Op::convert: return reads_floats() && is_readable(node.dtype()) && is_exact(node);
    case Op::buffer:
    case Op::reshape:
    case Op::broadcast: return is_readable(node.dtype()) && node.numel() > 0;
    case Op::constant:
    case Op::number: return is_readable(node.dtype()) && node.rank() == 0;
    default: return false;
  }
}

Grid evaluate(const Value& node, std::span<const Grid* const> inputs) {
  if (inputs.empty()) return integers::dense({widened(node.as<attributes::Literal>().bits[0], node.dtype())}, {});
  if (!is_elementwise(node.op())) return integers::evaluate(node, inputs);
  Elements results = integers::elements_of(*inputs[0], node.shape());
  const Elements others = integers::elements_of(*inputs.back(), node.shape());
  for (size_t i = 0; i < results.size(); ++i) {
    const auto x = std::bit_cast<double>(results[i]);
    if (node.op() == Op::abs) results[i] = std::bit_cast<int64_t>(std::abs(x));
    if (node.op() == Op::is_finite) results[i] = std::isfinite(x) ? 1 : 0;
    if (node.op() == Op::compare)
      results[i] = holds(node.as<attributes::Compare>().comparison, x, std::bit_cast<double>(others[i])) ? 1 : 0;
  }
  return integers::dense(std::move(results), node.shape());
}

}  // namespace systolic::runtime::float_tests
