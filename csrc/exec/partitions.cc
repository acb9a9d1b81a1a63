#include "exec/partitions.h"

#include <algorithm>

#include "base/boxes.h"
#include "exec/reported_sharding.h"
#include "pjrt/placeholder.h"

namespace systolic::exec {
namespace {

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
  const Mesh& mesh = *program.placement()->mesh;
  if (mesh.size() == 1) return std::vector<Sharding>(program.outputs().size());
  const std::vector<Instruction> instructions = program.instructions();
  std::vector<Type> types;
  for (const int64_t position : program.outputs()) types.push_back(instructions[position].type);
  return reported_shardings(loaded.optimized_program(), loaded.output_shapes(), mesh, types);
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
