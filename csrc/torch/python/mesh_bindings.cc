// What torch.tpu.spmd needs. A sharding is a list of pairs of a dimension and an axis of the mesh.
#include <torch/csrc/utils/pybind.h>

#include "runtime/trace_scope.h"
#include "torch/device/device.h"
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
  runtime::mark(lock, *storage, wanted);
  return true;
}

// Of a computed tensor that is all of its storage. Nothing if it is on one device.
std::optional<std::pair<int64_t, Splits>> computed_sharding(const at::Tensor& tensor) {
  const runtime::Lock lock;
  const auto [storage, view] = place_of(tensor);
  const Value& contents = storage->contents();
  const auto buffer = contents.defined() && contents.is_computed() ? contents.node()->array->buffer : nullptr;
  if (!buffer || buffer->shards() == nullptr) return std::nullopt;
  const Dims order = view.memory_order();
  const bool has_own_axes = contents.shape() == pick(view.type.shape, order);
  Splits splits;
  for (const auto& [place, axis] : buffer->shards()->sharding.splits)
    splits.emplace_back(has_own_axes ? order[place] : -1, axis);
  return std::pair(buffer->shards()->mesh->number, splits);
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
  module.def("computed_sharding", &computed_sharding);
  module.def("note_mesh_launches", &note_mesh_launches);
}};

}  // namespace
}  // namespace systolic::glue
