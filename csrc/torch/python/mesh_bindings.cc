// What torch.tpu.spmd needs. A sharding is a list of pairs of a dimension and an axis of the mesh.
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/utils/pybind.h>

#include "runtime/trace_scope.h"
#include "runtime/transfers.h"
#include "torch/device/device.h"
#include "torch/device/sharded_gradients.h"
#include "torch/device/tensors.h"
#include "torch/python/bindings.h"

namespace systolic::glue {
namespace {

namespace py = pybind11;
using Splits = std::vector<std::pair<int64_t, int64_t>>;

int64_t add_mesh(const std::vector<int64_t>& axes, const std::vector<int64_t>& devices) {
  runtime::Runtime& all = tpu_of(kTpu).runtime();
  return all.meshes.add(*all.target().client, std::span(axes), std::span(devices))->number;
}

// False for a tensor that is only a part of its storage.
bool mark_storage(const at::Tensor& tensor, int64_t mesh, const Splits& splits) {
  {
    const runtime::Lock lock;
    const auto [storage, view] = place_of(tensor);
    if (!view.covers(storage->bytes()) || runtime::TraceScope::current() != nullptr) return false;
    const Dims order = view.memory_order();
    runtime::Mark wanted{the_runtime().meshes.at(mesh), {}, {view.type.dtype, pick(view.type.shape, order)}};
    for (int64_t place = 0; place < std::ssize(order); ++place) {
      for (const auto& [dimension, axis] : splits) {
        if (dimension == order[place]) wanted.sharding.splits.push_back({place, axis});
      }
    }
    if (storage->mark() != nullptr && storage->mark()->mesh == wanted.mesh) wanted.weight = storage->mark()->weight;
    runtime::mark(lock, *storage, wanted);
  }
  shard_gradient(tensor);
  return true;
}

// The tensor must be marked.
void mark_as_weight(const at::Tensor& tensor, bool splits_batch, int64_t batch_axes) {
  const runtime::Lock lock;
  runtime::DeviceStorage& storage = *place_of(tensor).storage;
  check(storage.mark() != nullptr, "the weight is on no mesh");
  runtime::Mark mark = *storage.mark();
  mark.weight = {splits_batch, batch_axes};
  storage.set_mark(mark, {});
}

void unmark_storage(const at::Tensor& tensor) {
  {
    const runtime::Lock lock;
    runtime::unmark(lock, *place_of(tensor).storage);
  }
  shard_gradient(tensor);
}

int64_t mesh_number(const at::Tensor& tensor) {
  const runtime::Lock lock;
  const runtime::DeviceStorage* storage = storage_of(tensor);
  return storage != nullptr ? runtime::mesh_number(*storage) : 0;
}

// A dimension is -1 where the view does not have the axes of `shape`, which are those of the sharding.
std::pair<int64_t, Splits> seen_through(const views::View& view, const Dims& shape, const Mesh& mesh,
                                        const Sharding& sharding) {
  const Dims order = view.memory_order();
  const bool has_own_axes = shape == pick(view.type.shape, order);
  Splits splits;
  for (const auto& [place, axis] : sharding.splits) splits.emplace_back(has_own_axes ? order[place] : -1, axis);
  return {mesh.number, splits};
}

// What the tensor was asked to be, if anything.
std::optional<std::pair<int64_t, Splits>> marked_sharding(const at::Tensor& tensor) {
  const runtime::Lock lock;
  const runtime::DeviceStorage* storage = storage_of(tensor);
  if (storage == nullptr || storage->mark() == nullptr) return std::nullopt;
  const runtime::Mark& mark = *storage->mark();
  return seen_through(place_of(tensor).view, mark.type.shape, *mark.mesh, mark.sharding);
}

// Of a tensor that is not pending. Nothing if it is on one device.
std::optional<std::pair<int64_t, Splits>> computed_sharding(const at::Tensor& tensor) {
  const runtime::Lock lock;
  const auto [storage, view] = place_of(tensor);
  const Value& contents = storage->contents();
  if (const runtime::Mark* mark = storage->mark(); mark != nullptr && !contents.defined())
    return seen_through(view, mark->type.shape, *mark->mesh, mark->fitted());
  const auto buffer = contents.defined() && contents.is_computed() ? contents.node()->array->buffer : nullptr;
  if (!buffer || buffer->shards() == nullptr) return std::nullopt;
  return seen_through(view, contents.shape(), *buffer->shards()->mesh, buffer->shards()->sharding);
}

void leave_unfilled(const at::Tensor& tensor, std::string name) {
  const runtime::Lock lock;
  place_of(tensor).storage->leave_unfilled(std::move(name));
}

// `tensor.data = data`, which PyTorch refuses for a tensor on the meta device.
void replace_meta_data(const at::Tensor& tensor, const at::Tensor& data) {
  if (auto* meta = torch::autograd::impl::get_autograd_meta(tensor)) meta->grad_accumulator_.reset();
  tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
}

// Whether a checkpoint's storages should be parked: on a mesh, they may be more than one device can hold.
bool parks_loads() {
  return the_runtime().is_started() && !the_runtime().meshes.is_empty() && !the_runtime().target().is_dry;
}

// Gives a storage on the device the bytes of an equally large one on the host, and sends nothing yet.
void park_storage(const c10::Storage& target, const c10::Storage& source) {
  const auto* first = static_cast<const char*>(source.data());
  const Type type{DType::u8, {static_cast<int64_t>(source.nbytes())}};
  auto array = runtime::park(type, std::vector(first, first + source.nbytes()));
  const runtime::Lock lock;
  runtime::DeviceStorage::at(target.data()).first->set_contents(buffer_value(type, std::move(array)));
}

// Starts or stops noting launches. Gives, for each executable so far, its optimised program and launches.
py::list note_mesh_launches(bool on) {
  std::vector<std::shared_ptr<const exec::Executable>> launched;
  {
    const runtime::Lock lock;
    launched = the_runtime().mesh_launches.value_or(launched);
    the_runtime().mesh_launches.reset();
    if (on) the_runtime().mesh_launches.emplace();
  }
  std::vector<std::pair<const exec::Executable*, int64_t>> counts;
  const auto count = [&](const exec::Executable* one) {
    const auto found = std::ranges::find(counts, one, [](const auto& pair) { return pair.first; });
    ++(found != counts.end() ? *found : counts.emplace_back(one, 0)).second;
  };
  for (const auto& whole : launched) {
    if (!whole->blocks) count(whole.get());
    for (size_t i = 0; whole->blocks && i < whole->blocks->sequence.pieces.size(); ++i)
      count(whole->blocks->executables[whole->blocks->sequence.pieces[i].program].get());
  }
  py::list rows;
  for (const auto& [one, launches] : counts)
    rows.append(py::make_tuple(py::bytes(one->loaded->optimized_program()), launches));
  return rows;
}

const Bindings meshes{[](py::module_& module) {
  module.def("add_mesh", &add_mesh);
  module.def("mesh_device_count", [] { return the_runtime().target().client->devices().size(); });
  module.def("mark_storage", &mark_storage, WithoutGil());
  module.def("mark_as_weight", &mark_as_weight, WithoutGil());
  module.def("unmark_storage", &unmark_storage, WithoutGil());
  module.def("mesh_number", &mesh_number, WithoutGil());
  module.def("marked_sharding", &marked_sharding, WithoutGil());
  module.def("leave_unfilled", &leave_unfilled, WithoutGil());
  module.def("replace_meta_data", &replace_meta_data);
  module.def("parks_loads", &parks_loads);
  module.def("park_storage", &park_storage, WithoutGil());
  module.def("computed_sharding", &computed_sharding);
  module.def("note_mesh_launches", &note_mesh_launches);
}};

}  // namespace
}  // namespace systolic::glue
