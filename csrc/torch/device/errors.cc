#include "torch/device/errors.h"

#include <Python.h>
#include <c10/util/Exception.h>
#include <torch/csrc/Exceptions.h>

#include "runtime/runtime.h"
#include "torch/device/device.h"

namespace systolic::glue {
namespace {

// For the Python exceptions that c10 has no class for.
[[noreturn]] void raise_in_python(PyObject* type, const std::string& message) {
  const pybind11::gil_scoped_acquire gil;
  PyErr_SetString(type, message.c_str());
  throw_python_error();
}

}  // namespace

void throw_python_error() {
  python_error error;
  error.persist();
  throw error;  // NOLINT(misc-throw-by-value-catch-by-reference): it must be persisted first.
}

void raise_in_torch(const Error& error, std::string_view op) {
  // A failed step is undone in Python before the user's handler runs.
  if (!runtime::Lock::is_held_by_this_thread()) the_runtime().events.deliver();
  const std::string message = op.empty() ? error.what() : text(op, "(): ", error.what());
  switch (error.kind()) {
    case ErrorKind::index: C10_THROW_ERROR(IndexError, message);
    case ErrorKind::value: C10_THROW_ERROR(ValueError, message);
    case ErrorKind::type: C10_THROW_ERROR(TypeError, message);
    case ErrorKind::not_implemented: C10_THROW_ERROR(NotImplementedError, message);
    case ErrorKind::out_of_memory: C10_THROW_ERROR(OutOfMemoryError, message);
    case ErrorKind::linalg: C10_THROW_ERROR(LinAlgError, message);
    case ErrorKind::zero_division: raise_in_python(PyExc_ZeroDivisionError, message);
    default: C10_THROW_ERROR(Error, message);
  }
}

}  // namespace systolic::glue
