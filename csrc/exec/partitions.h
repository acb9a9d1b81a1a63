// Runs a program that XLA has partitioned over a mesh, and moves arrays onto one.
#pragma once

#include "exec/executor.h"

namespace systolic::exec {

// How a program that is placed on `mesh` should take the buffer. One that is not on that mesh is replicated.
Sharding sharding_on(const Mesh& mesh, const pjrt::Buffer* buffer);

// Sends each device its own tile. `sharding` must fit the type.
std::shared_ptr<pjrt::Buffer> upload_tiles(Executor& executor, const std::shared_ptr<const Mesh>& mesh,
                                           const Sharding& sharding, const Type& type, const void* data);
std::shared_ptr<pjrt::Buffer> placeholder_tiles(const pjrt::Client& client, const std::shared_ptr<const Mesh>& mesh,
                                                const Sharding& sharding, const Type& type);
// The array as one buffer on `device`. A sharded one goes through the host.
std::shared_ptr<pjrt::Buffer> gathered(Executor& executor, const pjrt::Buffer& buffer, const pjrt::Device& device);

// What XLA chose for the outputs of a placed program.
std::vector<Sharding> output_shardings(const pjrt::Executable& loaded, const Program& program);

pjrt::Launch launch_on_mesh(Executor& executor, const Executable& executable, const Inputs& inputs,
                            std::span<const Type* const> output_types);

}  // namespace systolic::exec
