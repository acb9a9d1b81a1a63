#include "ops/support/promotion.h"

#include <array>

#include "ops/support/context.h"

namespace systolic::ops {
namespace {

int category(DType dtype) {
  if (is_inexact(dtype)) return is_complex(dtype) ? 3 : 2;
  return dtype == DType::pred ? 0 : 1;
}

DType python_type(const Number& number) {
  switch (number.kind()) {
    case Number::Kind::boolean: return DType::pred;
    case Number::Kind::integer: return DType::s64;
    case Number::Kind::floating: return default_float();
    default: return complex_type(default_float());
  }
}

std::optional<DType> combine(std::optional<DType> stronger, std::optional<DType> weaker) {
  if (!stronger || !weaker) return stronger ? stronger : weaker;
  if (category(*weaker) <= category(*stronger)) return stronger;
  return is_floating(*stronger) ? complex_type(*stronger) : promote_types(*stronger, *weaker);
}

}  // namespace

DType result_type(std::initializer_list<std::reference_wrapper<const Operand>> operands) {
  // Arrays, 0-dim tensors and Python numbers.
  std::array<std::optional<DType>, 3> tiers;
  for (const Operand& operand : operands) {
    const std::optional<DType> own = operand.dtype();
    std::optional<DType>& tier = tiers[!own ? 2 : operand.shape().empty() ? 1 : 0];
    const DType dtype = own ? *own : python_type(operand.number());
    tier = tier ? promote_types(*tier, dtype) : dtype;
  }
  return combine(tiers[0], combine(tiers[1], tiers[2])).value_or(DType::pred);
}

DType float_result(DType dtype) { return is_inexact(dtype) ? dtype : default_float(); }

bool can_cast(DType from, DType to) { return category(from) <= category(to); }

void check_dtype(bool supported, DType dtype) {
  check_implemented(supported, "not implemented for ", dtype, "; convert the input with .to()");
}

}  // namespace systolic::ops
