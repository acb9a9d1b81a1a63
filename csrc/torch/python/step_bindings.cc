// What torch_systolic._patches._journal needs to know of training steps.
#include <torch/csrc/utils/pybind.h>

#include "runtime/step_safety.h"
#include "runtime/trace_scope.h"
#include "torch/device/device.h"
#include "torch/dispatch/backward_pass.h"
#include "torch/python/bindings.h"

namespace systolic::glue {
namespace {

namespace py = pybind11;

runtime::Device* device_of_step() {
  return runtime::TraceScope::current() == nullptr && !the_runtime().is_in_bad_fork() ? training_device() : nullptr;
}

uint64_t step_in_doubt() {
  runtime::Device* tpu = device_of_step();
  if (tpu == nullptr) return 0;
  uint64_t step = 0;
  {
    const runtime::Lock lock;
    tpu->pending().settle_earlier_steps(lock);
    step = tpu->pending().safety().step_in_doubt();
  }
  the_runtime().events.deliver();
  return step;
}

bool confirm_step() {
  runtime::Device* tpu = device_of_step();
  if (tpu == nullptr) return true;
  bool has_passed = false;
  {
    const runtime::Lock lock;
    has_passed = tpu->pending().confirm_step(lock);
  }
  the_runtime().events.deliver();
  return has_passed;
}

void observe_leaves(const py::function& observer) {
  set_leaf_observer([observer](uint64_t step, bool has_open_checks, const std::vector<Leaf>& leaves) {
    const py::gil_scoped_acquire gil;
    py::list pairs;
    for (const auto& [tensor, is_new] : leaves) pairs.append(py::make_tuple(at::Tensor(tensor), is_new));
    observer(step, has_open_checks, pairs);
  });
}

const Bindings training_steps{[](py::module_& module) {
  module.def("step_in_doubt", &step_in_doubt, WithoutGil());
  module.def("confirm_step", &confirm_step, WithoutGil());
  module.def("observe_leaves", &observe_leaves);
}};

}  // namespace
}  // namespace systolic::glue
