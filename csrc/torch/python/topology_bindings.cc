// Compiling for a TPU that is not there.
#include "exec/compile_options.h"
#include "torch/device/device.h"
#include "torch/python/bindings.h"

namespace systolic::glue {
namespace {

namespace py = pybind11;
using pjrt::Topology;

py::tuple compile(const Topology& topology, const std::string& stablehlo, const pjrt::Options& overrides) {
  pjrt::Options flags = overrides;
  flags.merge(pjrt::Options(the_runtime().options()->flags));
  const pjrt::CompileOptions options = exec::tpu_compile_options(interface_of(stablehlo), flags);
  pjrt::Analysis analysis;
  {
    const py::gil_scoped_release without_gil;
    analysis = topology.compile(stablehlo, options.serialize());
  }
  return py::make_tuple(analysis.memory, analysis.costs, py::bytes(analysis.optimized_program));
}

void check_compiles_for(const std::vector<std::pair<std::string, std::shared_ptr<Topology>>>& targets) {
  the_runtime().check_compiles_for({targets.begin(), targets.end()});
}

const Bindings topologies{[](py::module_& module) {
  py::class_<Topology, std::shared_ptr<Topology>>(module, "Topology")
      .def(py::init<const std::string&, const std::string&, const pjrt::Options&>())
      .def("device_attributes", &Topology::device_attributes)
      .def("compile", &compile);
  module.def("set_dry_run", [](bool on) { the_runtime().set_dry_run(on); });
  module.def("set_lowers_for_tpu", [](bool on) { the_runtime().set_lowers_for_tpu(on); });
  module.def("check_compiles_for", &check_compiles_for);
}};

}  // namespace
}  // namespace systolic::glue
