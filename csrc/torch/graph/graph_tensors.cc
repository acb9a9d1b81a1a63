#include "torch/graph/graph_tensors.h"

#include "torch/device/device.h"
#include "torch/device/strides.h"

namespace systolic::glue {

Geometry Geometry::of(const at::TensorBase& tensor) {
  return {tensor.scalar_type(),    dims_of(tensor.sizes()), dims_of(tensor.strides()),
          tensor.storage_offset(), tensor.is_conj(),        tensor.is_neg()};
}

at::TensorBase Geometry::on(c10::Storage storage, int64_t extra_offset) const {
  at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(array_ref(sizes), array_ref(strides), offset + extra_offset);
  if (is_conj) tensor._set_conj(true);
  if (is_neg) tensor._set_neg(true);
  return tensor;
}

c10::Storage new_storage(runtime::Device& tpu, size_t bytes, const Value& contents) {
  c10::DataPtr data = allocate(tpu, bytes);
  if (contents.defined()) runtime::DeviceStorage::at(data.get()).first->set_contents(contents);
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), &device_allocator(), /*resizable=*/true};
}

at::TensorBase dense_like(runtime::Device& tpu, const at::TensorBase& model) {
  views::View view{type_of(model), dims_of(model.strides())};
  if (!model.is_non_overlapping_and_dense()) view.strides = strides_in_order(view.type.shape, view.memory_order());
  return new_tensor(tpu, model.scalar_type(), model.sizes(), array_ref(view.strides));
}

Value contents_of(const at::TensorBase& tensor) {
  const void* data = tensor.storage().data();
  return data == nullptr ? Value() : runtime::DeviceStorage::at(data).first->contents();
}

Values read_all(const Tensors& tensors) {
  Values values;
  values.reserve(tensors.size());
  for (const at::TensorBase& tensor : tensors) {
    check(is_on_device(tensor), "expected a tensor on the tpu device but got one on ", tensor.device().str());
    values.push_back(read(tensor));
  }
  return values;
}

void write_all(const Tensors& tensors, const Values& values) {
  for (size_t i = 0; i < tensors.size(); ++i) write(tensors[i], values[i]);
}

CheckSpecs specs_of(const runtime::Checks& checks) {
  CheckSpecs specs;
  for (const auto& one : checks) specs.push_back(one->spec);
  return specs;
}

runtime::Checks checks_among(const Values& outputs, const CheckSpecs& specs) {
  runtime::Checks checks;
  auto worst_offset = outputs.end() - std::ssize(specs);
  for (const auto& spec : specs) checks.push_back(std::make_shared<runtime::Check>(spec, *worst_offset++));
  return checks;
}

}  // namespace systolic::glue
