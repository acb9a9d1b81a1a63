// Waiting for the device from Python: on request, before a save, and at exit.
#include <unistd.h>

#include <cstdio>

#include "base/waiting.h"
#include "pjrt/placeholder.h"
#include "torch/device/device.h"
#include "torch/python/bindings.h"

namespace systolic::glue {
namespace {

namespace py = pybind11;

// PyTorch has let go of the GIL for most calls, but not for all.
std::shared_ptr<void> release_gil() {
  const bool holds_gil = Py_IsInitialized() != 0 && PyGILState_Check() != 0;
  return holds_gil ? std::make_shared<py::gil_scoped_release>() : nullptr;
}

void run_signal_handlers() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw_python_error();
}

void synchronize_device(int index) {
  if (the_runtime().is_started()) the_runtime().device(index).synchronize();
}

// Raises what reading the storage would.
void check_readable(uintptr_t address) {
  const runtime::Lock lock;
  runtime::DeviceStorage& storage =
      *runtime::DeviceStorage::at(reinterpret_cast<void*>(address)).first;  // NOLINT(performance-no-int-to-ptr)
  if (!storage.contents().defined()) return storage.check_filled();
  runtime::Device& tpu = tpu_of({kTpu, static_cast<c10::DeviceIndex>(storage.device().index())});
  tpu.pending().adopt(storage);
  const std::shared_ptr<const Array> array = tpu.compute(lock, Value(storage.contents())).array;
  tpu.launcher().wait_until(lock, 0);
  lock.while_released([&] { tpu.check_readable(*array); });
  check(!array->buffer || !pjrt::is_placeholder(*array->buffer) || the_runtime().target().is_dry,
        pjrt::kPlaceholderError);
}

// Python ignores what its own exit handlers raise.
void exit_with_failure(int status, void*) {
  if (status != 0) return;
  std::fflush(nullptr);
  _exit(1);
}

// XLA's threads must not be running while the process is torn down. Of the work that was never started only the checks
// run, and those only if `reports_failures`.
void finish_launches(bool reports_failures) {
  if (!the_runtime().is_started() || the_runtime().is_in_bad_fork()) return;
  for (int index = 0; index < the_runtime().device_count(); ++index) {
    runtime::Device& tpu = the_runtime().device(index);
    if (!reports_failures) {
      const runtime::Lock lock;
      tpu.launcher().wait_until(lock, 0);
    } else if (const std::optional<Error> failure = tpu.finish()) {
      notify(text("the program ended before this was raised: ", failure->what()));
      on_exit(exit_with_failure, nullptr);
    }
  }
}

const Bindings waits{[](py::module_& module) {
  set_wait_hooks({release_gil, run_signal_handlers});
  module.def("synchronize", &synchronize_device, WithoutGil());
  module.def("check_readable", &check_readable, WithoutGil());
  module.def("finish_launches", &finish_launches, WithoutGil());
}};

}  // namespace
}  // namespace systolic::glue
