#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/ops/_efficientzerotensor_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/MemoryFormat.h>
#include <torch/library.h>

#include "torch/device/device.h"
#include "torch/device/errors.h"
#include "torch/device/tensors.h"
#include "torch/kernels/kernels.h"

namespace systolic::glue {
namespace {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

Dims strides_for(IntArrayRef sizes, optional<c10::MemoryFormat> format) {
  switch (format.value_or(c10::MemoryFormat::Contiguous)) {
    case c10::MemoryFormat::Contiguous: return contiguous_strides(dims_of(sizes));
    case c10::MemoryFormat::ChannelsLast:
      TORCH_CHECK(sizes.size() == 4, "required rank 4 tensor to use channels_last format");
      return dims_of(c10::get_channels_last_strides_2d(sizes));
    case c10::MemoryFormat::ChannelsLast3d:
      TORCH_CHECK(sizes.size() == 5, "required rank 5 tensor to use channels_last_3d format");
      return dims_of(c10::get_channels_last_strides_3d(sizes));
    default: TORCH_CHECK(false, "unsupported memory format ", *format);
  }
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                     optional<c10::Device> device, optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "only dense CPU tensors can be pinned");
  at::detail::check_size_nonnegative(sizes);
  const c10::ScalarType type = c10::dtype_or_default(dtype);
  translating_errors({}, [&] { dtype_of(type); });
  return new_tensor(tpu_of(device.value_or(kTpu)), type, sizes, strides);
}

Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
             optional<c10::Device> device, optional<bool> pin_memory, optional<c10::MemoryFormat> format) {
  return empty_strided(sizes, array_ref(strides_for(sizes, format)), dtype, layout, device, pin_memory);
}

// Forward-mode autograd's placeholder. Real zeros cost nothing until they are computed.
Tensor zero_tensor(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
                   optional<c10::Device> device, optional<bool> pin_memory) {
  const c10::Device tpu(kTpu, static_cast<c10::DeviceIndex>(tpu_of(device.value_or(kTpu)).index()));
  Tensor zeros = at::native::_efficientzerotensor(sizes, dtype, layout, tpu, pin_memory);
  // ATen gives it the CPU's dispatch key, so an op that takes no other tensor would run the CPU's kernel on our memory.
  zeros.unsafeGetTensorImpl()->_change_backend_component_keys(tpu);
  return zeros;
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes, optional<c10::MemoryFormat> format) {
  const bool keeps_strides = self.sizes() == sizes && !format;
  resize_tensor(self, sizes, array_ref(keeps_strides ? dims_of(self.strides()) : strides_for(sizes, format)));
  return self;
}

Tensor& set_to_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  resize_tensor(self, sizes, array_ref(strides.empty() ? contiguous_strides(dims_of(sizes)) : dims_of(strides)));
  return self;
}

Tensor& set_to_nothing(Tensor& self) {
  return set_to_storage(self, new_tensor(tpu_of(self.device()), self.scalar_type(), {0}, {1}).storage(), 0, {0}, {1});
}

// Saying yes lets Module.to() swap a parameter's data in place, which is what keeps tied weights tied.
bool has_compatible_shallow_copy_type(const Tensor& self, const Tensor& from) {
  const auto is_plain = [](const Tensor& tensor) {
    return (tensor.is_cpu() || is_on_device(tensor)) && tensor.layout() == c10::kStrided && !tensor.is_quantized() &&
           !tensor.is_nested() && !tensor.key_set().has_any(c10::python_ks);
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// A tensor that is made like a sharded one is sharded like it, which is how an optimizer's state follows its weight.
at::Tensor empty_like(const at::Tensor& model, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                      std::optional<c10::Device> device, std::optional<bool> pin,
                      std::optional<c10::MemoryFormat> format) {
  at::Tensor result = at::native::empty_like(model, dtype, layout, device, pin, format);
  if (the_runtime().meshes.is_empty() || !is_on_device(result) || result.strides() != model.strides()) return result;
  const runtime::Lock lock;
  const runtime::DeviceStorage* source = result.numel() > 0 ? storage_of(model) : nullptr;
  if (source == nullptr || source->mark() == nullptr) return result;
  const auto [storage, view] = place_of(result);
  runtime::Mark mark = source->mark()->for_companion(view.type.dtype);
  if (pick(view.type.shape, view.memory_order()) != mark.type.shape) return result;
  // Module.to_empty() makes these of a model that came from the meta device, and they take its tensors' places.
  if (const std::string* name = source->unfilled_name()) {
    mark.weight = source->mark()->weight;
    storage->leave_unfilled(*name);
  }
  storage->set_mark(mark, {});
  return result;
}

}  // namespace

void register_storage_kernels(torch::Library& aten) {
  aten.impl("empty_like", TORCH_FN(empty_like));
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  aten.impl("resize_", TORCH_FN(resize));
  aten.impl("set_", TORCH_FN(set_to_nothing));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_to_storage));
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
  // A clone shares its Value until one of the two is written to, so it is lazy already.
  aten.impl("_lazy_clone", [](const Tensor& self) { return self.clone(); });
  aten.impl("record_stream", [](Tensor&, c10::Stream) {});

  // A view is only sizes, strides and an offset, so the CPU's code serves.
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  aten.impl("unfold", TORCH_FN(at::native::unfold));
  aten.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  aten.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  aten.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  aten.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  aten.impl("set_.source_Storage",
            [](Tensor& self, c10::Storage storage) -> Tensor& { return at::native::set_(self, std::move(storage)); });
}

}  // namespace systolic::glue
