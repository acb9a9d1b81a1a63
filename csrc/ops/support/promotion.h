// PyTorch's rules for the dtype of a result.
#pragma once

#include <initializer_list>

#include "ir/number.h"

namespace systolic::ops {

// torch.result_type: 0-dim tensors, and below them Python numbers, matter only if they are of a higher category.
DType result_type(std::initializer_list<std::reference_wrapper<const Operand>> operands);
inline DType result_type(const Operand& a, const Operand& b) { return result_type({std::cref(a), std::cref(b)}); }

// The result of an op such as sin or true division: integers and bool become the default float.
DType float_result(DType dtype);

// torch.can_cast: never from a higher category (bool, integer, floating, complex) to a lower one.
bool can_cast(DType from, DType to);

// x in the dtype that the CPU computes in. Rounding once, at the end of the op, is what makes bfloat16 results agree.
inline Value widen(const Value& x) { return x.to(compute_type(x.dtype())); }

// Raises NotImplementedError, as a CPU kernel does for a dtype that it was not built for.
void check_dtype(bool supported, DType dtype);

}  // namespace systolic::ops
