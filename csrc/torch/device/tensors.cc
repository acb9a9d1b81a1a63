#include "torch/device/tensors.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/graph_task.h>

#include <array>

#include "ir/elementwise.h"
#include "ir/flat_rows.h"
#include "ir/structure.h"
#include "runtime/lock.h"
#include "torch/device/device.h"
#include "torch/device/errors.h"
#include "torch/device/sharded_gradients.h"
#include "torch/dispatch/backward_pass.h"
#include "torch/dispatch/recomputation.h"

namespace systolic::glue {
namespace {

using c10::ScalarType;
using runtime::DeviceStorage;

// In the order of DType.
constexpr std::array kScalarTypes{ScalarType::Bool,          ScalarType::Byte,         ScalarType::UInt16,
                                  ScalarType::UInt32,        ScalarType::UInt64,       ScalarType::Char,
                                  ScalarType::Short,         ScalarType::Int,          ScalarType::Long,
                                  ScalarType::Float8_e4m3fn, ScalarType::Float8_e5m2,  ScalarType::Half,
                                  ScalarType::BFloat16,      ScalarType::Float,        ScalarType::Double,
                                  ScalarType::ComplexFloat,  ScalarType::ComplexDouble};

constexpr auto kDTypes = [] {
  std::array<std::optional<DType>, static_cast<size_t>(ScalarType::NumOptions)> all{};
  for (size_t i = 0; i < kScalarTypes.size(); ++i) all[static_cast<size_t>(kScalarTypes[i])] = static_cast<DType>(i);
  return all;
}();

// Its own inverse.
Value with_math_bits(const at::TensorBase& tensor, Value value) {
  if (tensor.is_conj()) value = conj(value);
  return tensor.is_neg() ? -value : value;
}

// The storage of a tensor that is simply all of its storage, in order. Most are, and they need no look at their
// strides.
DeviceStorage* whole_storage(const at::TensorBase& tensor) {
  if (!tensor.is_contiguous() || tensor.storage_offset() != 0 || tensor.is_conj() || tensor.is_neg()) return nullptr;
  const auto [storage, first_byte] = DeviceStorage::at(tensor.storage().data());
  return first_byte == 0 && storage->bytes() == tensor.numel() * static_cast<int64_t>(tensor.itemsize()) ? storage
                                                                                                         : nullptr;
}

bool has_type_of(const at::TensorBase& tensor, const Value& value) {
  return value.defined() && scalar_type_of(value.dtype()) == tensor.scalar_type() &&
         array_ref(value.shape()) == tensor.sizes();
}

}  // namespace

DType dtype_of(ScalarType type) {
  const std::optional<DType> dtype = kDTypes[static_cast<size_t>(type)];
  if (dtype) return *dtype;
  fail(ErrorKind::not_implemented, "the tpu device has no dtype ", c10::toString(type),
       "; convert the tensor or keep it on the CPU");
}

ScalarType scalar_type_of(DType dtype) { return kScalarTypes[static_cast<size_t>(dtype)]; }

at::TensorBase new_tensor(runtime::Device& tpu, ScalarType type, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type));
  auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes, allocate(tpu, bytes),
                                                       &device_allocator(), /*resizable=*/true);
  at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr resized = allocate(tpu_of(storage.device()), bytes);
  if (bytes > 0 && storage.nbytes() > 0) {
    translating_errors("resize_", [&] {
      const runtime::Lock lock;
      const Value& old = DeviceStorage::at(storage.data()).first->contents();
      if (!old.defined()) return;
      const Value flat = flatten(bytes % byte_width(old.dtype()) == 0 ? old : views::reinterpret(old, DType::u8));
      const int64_t count = static_cast<int64_t>(bytes) / byte_width(flat.dtype());
      DeviceStorage::at(resized.get()).first->set_contents(pad_axis(flat, 0, 0, 0, count - flat.numel()));
    });
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

void resize_tensor(const at::TensorBase& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

Place place_of(const at::TensorBase& tensor) {
  const auto [storage, first_byte] = DeviceStorage::at(tensor.storage().data());
  Place place{storage, {type_of(tensor), dims_of(tensor.strides()), tensor.storage_offset()}};
  if (first_byte != 0) {
    const int64_t width = byte_width(place.view.type.dtype);
    check(first_byte % width == 0, "a storage that starts at byte ", first_byte, " cannot hold ",
          place.view.type.dtype);
    place.view.offset += first_byte / width;
  }
  return place;
}

Value read(const at::TensorBase& tensor) {
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return zeros(type_of(tensor));
  if (const DeviceStorage* storage = whole_storage(tensor);
      storage != nullptr && storage->mark() == nullptr && has_type_of(tensor, storage->contents())) {
    return storage->contents();
  }
  const Place place = place_of(tensor);
  return with_math_bits(tensor, place.storage->read(place.view));
}

void write(const at::TensorBase& tensor, const Value& value) {
  if (tensor.numel() == 0) return;
  if (DeviceStorage* storage = whole_storage(tensor); storage != nullptr && has_type_of(tensor, value)) {
    return storage->set_contents(unfolded(value));
  }
  const Place place = place_of(tensor);
  place.storage->write(place.view, with_math_bits(tensor, value));
}

void write_changes(const at::TensorBase& tensor, const Value& value, Combiner how) {
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return write(tensor, value);
  const auto [storage, view] = place_of(tensor);
  if (!view.may_overlap()) return write(tensor, value);
  storage->set_contents(
      views::write_changes(storage->contents(), storage->bytes(), view, with_math_bits(tensor, value), how));
}

DeviceStorage* storage_of(const at::TensorBase& tensor) {
  if (!is_on_device(tensor) || !tensor.has_storage() || tensor.storage().data() == nullptr) return nullptr;
  return DeviceStorage::at(tensor.storage().data()).first;
}

void clear_if_abandoned(const at::TensorBase& tensor) {
  if (DeviceStorage* storage = storage_of(tensor)) storage->clear_if_abandoned();
}

void Uses::begin_op(const runtime::Lock& lock, runtime::Device& tpu, uint64_t op, bool may_be_forward,
                    size_t weight) const {
  using enum runtime::OpKind;
  runtime::OpKind kind = may_be_forward && requires_grad_ ? forward : plain;
  if (is_in_backward_pass()) {
    kind = torch::autograd::get_current_graph_task_keep_graph() ? backward : final_backward;
    watch_backward_pass(tpu);
  }
  tpu.pending().begin_op(lock, {op, uses_, kind, weight});
}

void Uses::add(const at::TensorBase& tensor) {
  DeviceStorage* storage = storage_of(tensor);
  if (storage == nullptr) return;
  const uint64_t manner = tensor.dim() == 0 ? 0 : tensor.strides()[0];
  const auto* autograd = tensor.unsafeGetTensorImpl()->autograd_meta();
  const bool requires_grad = autograd != nullptr && tensor.requires_grad();
  requires_grad_ |= requires_grad;
  if (requires_grad && storage->mark() != nullptr) shard_leaf_gradient(tensor);
  // A view's grad_fn is built on demand, which is not something to do under the Lock.
  const bool is_parameter = requires_grad && !tensor.is_view() && tensor.is_leaf();
  uses_.push_back({storage, manner, is_parameter});
}

}  // namespace systolic::glue
