// Between ATen's tensors and the core's storages and Values.
//
// Copying or dropping a Tensor handle can take the GIL, so under the Lock tensors are only ever borrowed.
#pragma once

#include <ATen/core/TensorBase.h>

#include "runtime/runtime.h"

namespace systolic::glue {

DType dtype_of(c10::ScalarType type);
c10::ScalarType scalar_type_of(DType dtype);
inline Dims dims_of(c10::IntArrayRef values) { return std::span(values.data(), values.size()); }
inline c10::IntArrayRef array_ref(const Dims& dims) { return {dims.data(), dims.size()}; }
inline Type type_of(const at::TensorBase& tensor) { return {dtype_of(tensor.scalar_type()), dims_of(tensor.sizes())}; }
inline bool is_on_device(const at::TensorBase& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

// A new tensor whose storage holds nothing yet.
at::TensorBase new_tensor(runtime::Device& tpu, c10::ScalarType type, c10::IntArrayRef sizes, c10::IntArrayRef strides);
// Both keep the bytes that were there.
void resize_storage(const c10::Storage& storage, size_t bytes);
void resize_tensor(const at::TensorBase& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// The rest needs the Lock.

struct Place {
  runtime::DeviceStorage* storage;
  views::View view;
};
// The tensor must have elements.
Place place_of(const at::TensorBase& tensor);

// Both honour the conjugate and negative bits.
Value read(const at::TensorBase& tensor);
void write(const at::TensorBase& tensor, const Value& value);
// The same where the tensor's elements may overlap. See views::write_changes().
void write_changes(const at::TensorBase& tensor, const Value& value, Combiner how);

// Null for a tensor that is not on the device, or whose storage is empty.
runtime::DeviceStorage* storage_of(const at::TensorBase& tensor);
// Prepares a tensor for an op that updates it. See DeviceStorage::clear_if_abandoned().
void clear_if_abandoned(const at::TensorBase& tensor);

// Collects the storages that one op uses, and announces the op.
class Uses {
 public:
  void add(const at::TensorBase& tensor);
  void add(runtime::DeviceStorage& storage) { uses_.push_back({&storage, 0, false}); }
  // An op on a tensor that requires gradients belongs to a forward pass if `may_be_forward`. It can let go of the Lock.
  void begin_op(const runtime::Lock& lock, runtime::Device& tpu, uint64_t op, bool may_be_forward,
                size_t weight = 1) const;
  std::span<const runtime::Use> all() const { return uses_; }

 private:
  SmallVector<runtime::Use, 8> uses_;
  bool requires_grad_ = false;
};

}  // namespace systolic::glue
