// Calls StableHLO that something else has written, such as an exported JAX function.
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// `results` give only their sizes and dtypes.
Values linked_call(std::string_view name, std::string_view definitions, const Values& inputs,
                   const std::vector<Type>& results) {
  return custom_call(text("@", name), inputs, results, definitions);
}
const Lowering linked_call_op{"linked_call(str name, str definitions, Tensor[] inputs, Tensor[] results) -> Tensor[]",
                              linked_call};

}  // namespace
}  // namespace systolic::ops
