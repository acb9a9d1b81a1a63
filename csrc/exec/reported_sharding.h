// Reads the shardings that XLA reports for a partitioned program's results.
//
// XLA has two forms of an xla.OpSharding. The CPU plugin gives a grid of tiles, and libtpu the mesh's axes for each
// dimension. Whatever else a reply holds raises, since a result that is taken for a replicated one is read wrongly.
#pragma once

#include "base/sharding.h"
#include "pjrt/protobuf.h"

namespace systolic::exec {

Sharding reported_sharding(const pjrt::MessageReader& op_sharding, const Mesh& mesh, const Type& type);

// `program` is an xla.HloModuleProtoWithConfig, and `tiles` are the sizes that the plugin gives each device's results.
std::vector<Sharding> reported_shardings(std::string_view program, const std::vector<Dims>& tiles, const Mesh& mesh,
                                         const std::vector<Type>& types);

}  // namespace systolic::exec
