#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "torch/device/errors.h"

namespace systolic::glue {

// Adds functions to torch_systolic._C. Each file that has some defines one of these at namespace scope.
class Bindings {
 public:
  explicit Bindings(void (*define)(pybind11::module_& module));
};

// For a function that records many ops, or may wait for a compile or the device.
using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

}  // namespace systolic::glue
