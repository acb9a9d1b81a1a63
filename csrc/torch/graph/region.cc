#include "torch/graph/region.h"

#include "runtime/trace_scope.h"
#include "torch/device/device.h"
#include "torch/device/strides.h"

namespace systolic::glue {

Tensors run_in(Region& region, const TensorFunction& body, const Tensors& arguments) {
  const Guarded<runtime::TraceScope> scope = make_guarded<runtime::TraceScope>();
  Tensors results = body(arguments);
  const runtime::Lock lock;
  region.results = read_all(results);
  region.checks = std::move(scope->checks);
  return results;
}

Tensors new_tensors(runtime::Device& tpu, const Values& values) {
  Tensors tensors;
  for (const Value& value : values) {
    const Dims strides = strides_in_order(value.shape(), range(value.rank()));
    tensors.push_back(new_tensor(tpu, scalar_type_of(value.dtype()), array_ref(value.shape()), array_ref(strides)));
  }
  const runtime::Lock lock;
  write_all(tensors, values);
  return tensors;
}

}  // namespace systolic::glue
