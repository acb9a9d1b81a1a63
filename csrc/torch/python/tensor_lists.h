// Between Python's lists and the tensors of traced functions. All of it needs the GIL.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include "torch/graph/graph_tensors.h"
#include "torch/python/bindings.h"

namespace systolic::glue {

inline Tensors tensors_among(const pybind11::handle& items) {
  Tensors tensors;
  for (const pybind11::handle item : items) {
    if (THPVariable_Check(item.ptr())) tensors.push_back(THPVariable_Unpack(item.ptr()));
  }
  return tensors;
}

inline pybind11::object wrapped(const at::TensorBase& tensor) {
  auto object = pybind11::reinterpret_steal<pybind11::object>(THPVariable_Wrap(tensor));
  if (!object) throw pybind11::error_already_set();
  return object;
}

inline pybind11::list wrapped(const Tensors& tensors) {
  pybind11::list list;
  for (const at::TensorBase& tensor : tensors) list.append(wrapped(tensor));
  return list;
}

// `function` takes a list of tensors and gives one.
inline TensorFunction of_tensors(const pybind11::function& function) {
  return [&function](const Tensors& arguments) {
    const pybind11::list results = function(wrapped(arguments));
    Tensors tensors = tensors_among(results);
    check(tensors.size() == results.size(), "expected the function to give only tensors");
    return tensors;
  };
}

}  // namespace systolic::glue
