// What the running plugin can tell of its devices.
#include "pjrt/description.h"
#include "pjrt/profiler.h"
#include "torch/device/device.h"
#include "torch/python/bindings.h"

namespace systolic::glue {
namespace {

namespace py = pybind11;

const pjrt::Device& device_at(int index) { return the_runtime().device(index).memory().device; }

py::bytes stop(pjrt::Profiler& profiler) {
  std::string trace;
  {
    const py::gil_scoped_release without_gil;
    trace = profiler.stop();
  }
  return trace;
}

const Bindings devices{[](py::module_& module) {
  module.def("device_attributes", [](int index) { return pjrt::describe(device_at(index)); });
  module.def("memory_statistics", [](int index) { return pjrt::memory_statistics(device_at(index)); });
  py::class_<pjrt::Profiler>(module, "Profiler")
      .def(py::init([] { return std::make_unique<pjrt::Profiler>(*device_at(0).plugin); }))
      .def("stop", &stop);
}};

}  // namespace
}  // namespace systolic::glue
