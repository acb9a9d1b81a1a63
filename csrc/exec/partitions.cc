#include "exec/partitions.h"

#include <algorithm>

#include "base/boxes.h"
#include "pjrt/placeholder.h"
#include "pjrt/protobuf.h"

namespace systolic::exec {
namespace {

// Field numbers, from xla/service/hlo.proto and xla/xla_data.proto.
enum : uint8_t { kModule = 1, kOutputSharding = 12 };
enum : uint8_t { kTiles = 3, kDeviceOrder = 4, kMembers = 5, kIotaSizes = 9, kIotaOrder = 10 };

// The partition of each tile, in row-major order. XLA lists them, or gives them as a transposed range.
std::vector<int64_t> partitions_by_tile(const pjrt::MessageReader& message) {
  std::vector<int64_t> partitions = message.integers(kDeviceOrder);
  if (!partitions.empty()) return partitions;
  const Dims sizes(std::span<const int64_t>(message.integers(kIotaSizes)));
  const Dims strides = contiguous_strides(sizes);
  partitions = {0};
  for (const int64_t axis : message.integers(kIotaOrder)) {
    for (const int64_t major : std::exchange(partitions, {})) {
      for (int64_t i = 0; i < sizes[axis]; ++i) partitions.push_back(major + i * strides[axis]);
    }
  }
  return partitions;
}

// One step along an axis of the mesh moves to another tile along one dimension, or else to a replica.
Sharding sharding_from(const pjrt::MessageReader& message, const Mesh& mesh, const Type& type) {
  const Dims tiles(std::span<const int64_t>(message.integers(kTiles)));
  if (tiles.empty()) return {};
  const std::vector<int64_t> partitions = partitions_by_tile(message);
  const Dims tile_strides = contiguous_strides(tiles);
  const auto tile_of = [&](int64_t partition, int64_t dimension) {
    return (std::ranges::find(partitions, partition) - partitions.begin()) / tile_strides[dimension] % tiles[dimension];
  };
  const Dims steps = contiguous_strides(mesh.axes);
  Sharding sharding;
  for (int64_t dimension = 0; dimension < type.rank(); ++dimension) {
    Dims axes = range(std::ssize(steps));
    std::ranges::sort(axes, std::greater{}, [&](int64_t axis) { return tile_of(steps[axis], dimension); });
    for (const int64_t axis : axes) {
      if (tile_of(steps[axis], dimension) > 0) sharding.splits.push_back({dimension, axis});
    }
  }
  bool is_understood = sharding.fitted(mesh, type.shape) == sharding;
  for (int64_t partition = 0; is_understood && partition < mesh.size(); ++partition) {
    const Dims start = sharding.tile_start(mesh, type.shape, partition);
    for (int64_t i = 0; i < type.rank(); ++i)
      is_understood &= start[i] * tiles[i] == tile_of(partition, i) * type.shape[i];
  }
  check(is_understood, "XLA cut a result of ", type, " into the tiles ", tiles,
        ", which do not follow the mesh's axes");
  return sharding;
}

std::vector<char> on_host(Executor& executor, const pjrt::Buffer& buffer) {
  std::vector<char> bytes(buffer.type().bytes());
  if (!bytes.empty()) executor.download(buffer, bytes.data());
  return bytes;
}

}  // namespace

Sharding sharding_on(const Mesh& mesh, const pjrt::Buffer* buffer) {
  const pjrt::Shards* shards = buffer != nullptr ? buffer->shards() : nullptr;
  return shards != nullptr && shards->mesh.get() == &mesh ? shards->sharding : Sharding{};
}

std::shared_ptr<pjrt::Buffer> upload_tiles(Executor& executor, const std::shared_ptr<const Mesh>& mesh,
                                           const Sharding& sharding, const Type& type, const void* data) {
  const pjrt::Client& client = *executor.target().client;
  if (!executor.keeps(type)) return placeholder_tiles(client, mesh, sharding, type);
  const Type tile = sharding.tile(*mesh, type);
  std::vector<char> bytes(tile.bytes());
  pjrt::Shards shards{mesh, sharding};
  for (int64_t partition = 0; partition < mesh->size(); ++partition) {
    const Dims start = sharding.tile_start(*mesh, type.shape, partition);
    if (!bytes.empty()) copy_box(tile, {static_cast<const char*>(data), type.shape, start}, {bytes.data(), tile.shape});
    shards.tiles.push_back(executor.upload(client.devices()[mesh->devices[partition]], tile, bytes.data()));
  }
  return std::make_shared<pjrt::Buffer>(std::move(shards), type);
}

std::shared_ptr<pjrt::Buffer> placeholder_tiles(const pjrt::Client& client, const std::shared_ptr<const Mesh>& mesh,
                                                const Sharding& sharding, const Type& type) {
  pjrt::Shards shards{mesh, sharding};
  const Type tile = sharding.tile(*mesh, type);
  for (const int64_t device : mesh->devices) shards.tiles.push_back(pjrt::placeholder(client.devices()[device], tile));
  return std::make_shared<pjrt::Buffer>(std::move(shards), type);
}

std::shared_ptr<pjrt::Buffer> gathered(Executor& executor, const pjrt::Buffer& buffer, const pjrt::Device& device) {
  if (pjrt::is_placeholder(buffer)) return pjrt::placeholder(device, buffer.type());
  const pjrt::Shards& shards = *buffer.shards();
  if (!shards.sharding.splits.empty()) return executor.upload(device, buffer.type(), on_host(executor, buffer).data());
  const auto own = std::ranges::find(shards.tiles, &device, [](const auto& tile) { return &tile->device(); });
  return own != shards.tiles.end() ? *own : shards.tiles[0]->copy_to(device);
}

std::vector<Sharding> output_shardings(const pjrt::Executable& loaded, const Program& program) {
  const std::string bytes = loaded.optimized_program();
  std::vector<Sharding> shardings(program.outputs().size());
  const Mesh& mesh = *program.placement()->mesh;
  if (mesh.size() == 1) return shardings;
  const auto all = pjrt::MessageReader(bytes).messages(kModule).at(0).messages(kOutputSharding);
  check(all.size() == 1, "the PJRT plugin does not say how it has sharded a program's results");
  const std::vector<pjrt::MessageReader> members = all[0].messages(kMembers);
  const std::vector<Instruction> instructions = program.instructions();
  for (size_t i = 0; i < shardings.size(); ++i)
    shardings[i] =
        sharding_from(members.empty() ? all[0] : members.at(i), mesh, instructions[program.outputs()[i]].type);
  return shardings;
}

pjrt::Launch launch_on_mesh(Executor& executor, const Executable& executable, const Inputs& inputs,
                            std::span<const Type* const> output_types) {
  const auto& [mesh, wanted] = *executable.program->placement();
  std::vector<const pjrt::Device*> devices;
  for (const int64_t index : mesh->devices) devices.push_back(&executor.target().client->devices()[index]);

  std::vector<std::vector<PJRT_Buffer*>> lists(devices.size());
  std::vector<std::shared_ptr<pjrt::Buffer>> moved;
  for (size_t i = 0; i < inputs.buffers.size(); ++i) {
    const pjrt::Buffer* buffer = inputs.buffers[i];
    const bool is_elsewhere = buffer->shards() != nullptr && buffer->shards()->mesh != mesh;
    if (is_elsewhere || sharding_on(*mesh, buffer) != wanted[i]) {
      const std::vector<char> bytes = on_host(executor, *buffer);
      buffer = moved.emplace_back(upload_tiles(executor, mesh, wanted[i], buffer->type(), bytes.data())).get();
    }
    for (size_t partition = 0; partition < devices.size(); ++partition) {
      const pjrt::Shards* shards = buffer->shards();
      lists[partition].push_back(
          (shards != nullptr ? *shards->tiles[partition] : buffer->replica_on(*devices[partition])).raw());
    }
  }
  std::vector<Type> tile_types;
  for (size_t i = 0; i < output_types.size(); ++i)
    tile_types.push_back(executable.outputs[i].tile(*mesh, *output_types[i]));

  std::vector<pjrt::Launch> launches = executable.loaded->launch(devices, lists, inputs.withheld, tile_types);
  pjrt::Launch whole{{}, launches[0].done};
  for (size_t partition = 1; partition < launches.size(); ++partition) whole.done->include({launches[partition].done});
  for (size_t i = 0; i < output_types.size(); ++i) {
    pjrt::Shards shards{mesh, executable.outputs[i]};
    for (pjrt::Launch& one : launches) shards.tiles.push_back(std::move(one.outputs[i]));
    whole.outputs.push_back(std::make_shared<pjrt::Buffer>(std::move(shards), *output_types[i]));
  }
  return whole;
}

}  // namespace systolic::exec
