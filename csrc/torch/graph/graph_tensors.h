// Tensors on their way into and out of traced functions.
#pragma once

#include <functional>

#include "runtime/lock.h"
#include "torch/device/tensors.h"

namespace systolic::glue {

using Tensors = std::vector<at::TensorBase>;
// Python code, so it is called without the Lock.
using TensorFunction = std::function<Tensors(const Tensors&)>;

struct DeleteUnderLock {
  template <class T>
  void operator()(T* object) const {
    const runtime::Lock lock;
    delete object;
  }
};

// Owns something that holds Values, on behalf of code that must not keep the Lock.
template <class T>
using Guarded = std::unique_ptr<T, DeleteUnderLock>;

template <class T, class... Arguments>
Guarded<T> make_guarded(Arguments&&... arguments) {
  const runtime::Lock lock;
  return Guarded<T>(new T(std::forward<Arguments>(arguments)...));
}

// How a tensor looks at its storage.
struct Geometry {
  static Geometry of(const at::TensorBase& tensor);
  // Must be called without the Lock.
  at::TensorBase on(c10::Storage storage, int64_t extra_offset = 0) const;

  c10::ScalarType dtype;
  Dims sizes;
  Dims strides;
  int64_t offset;
  bool is_conj;
  bool is_neg;
};

// A new storage, which holds `contents` if those are defined. Needs the Lock.
c10::Storage new_storage(runtime::Device& tpu, size_t bytes, const Value& contents);

// A new tensor with the sizes and dtype of `model`, its axes in the same order in memory, and no gaps or repeats.
at::TensorBase dense_like(runtime::Device& tpu, const at::TensorBase& model);

// The rest needs the Lock.

// Undefined for a tensor whose storage is empty or was never written.
Value contents_of(const at::TensorBase& tensor);
Values read_all(const Tensors& tensors);
void write_all(const Tensors& tensors, const Values& values);
using CheckSpecs = std::vector<std::shared_ptr<const runtime::CheckSpec>>;
CheckSpecs specs_of(const runtime::Checks& checks);
// The checks that were made inside a function, given its outputs, the last of which are their worst offsets.
runtime::Checks checks_among(const Values& outputs, const CheckSpecs& specs);

}  // namespace systolic::glue
