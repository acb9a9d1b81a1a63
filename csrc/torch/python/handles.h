// What Python holds of the runtime's immutable objects. pybind11 cannot hold a pointer to const itself.
#pragma once

#include "runtime/live_tensors.h"
#include "torch/python/bindings.h"

namespace systolic::glue {

struct ProgramHandle {
  std::shared_ptr<const Program> program;
};

struct LiveTensorsHandle {
  std::shared_ptr<const runtime::LiveTensors> tensors;
};

}  // namespace systolic::glue
