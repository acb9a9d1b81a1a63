#include "exec/reported_sharding.h"

#include <algorithm>

#include "base/error.h"

namespace systolic::exec {
namespace {

using pjrt::MessageReader;

// Field numbers, from xla/service/hlo.proto and xla/xla_data.proto.
enum : uint8_t { kModule = 1, kOutputSharding = 12 };
namespace op_sharding {
enum : uint8_t {
  kKind = 1,
  kTileShape = 2,
  kTiles = 3,
  kDevices = 4,
  kMembers = 5,
  kReplicatesLast = 6,
  kMetadata = 7,
  kLastKinds = 8,
  kIotaSizes = 9,
  kIotaOrder = 10,
  kNamed = 14
};
enum : uint8_t { kReplicated = 0, kTuple = 2, kTiled = 3 };
}  // namespace op_sharding
namespace named_sharding {
enum : uint8_t { kMesh = 2, kDimensions = 3, kReplicatedAxes = 4, kMetadata = 6, kReduction = 8 };
enum : uint8_t { kAxes = 1, kDevices = 2, kIota = 3 };
enum : uint8_t { kAxisName = 1, kAxisSize = 2 };
enum : uint8_t { kIotaSizes = 1, kIotaOrder = 2 };
enum : uint8_t { kDimensionAxes = 1, kIsClosed = 2 };
enum : uint8_t { kAxisIndex = 1, kSubAxis = 2 };
enum : uint8_t { kSizeBefore = 1, kSubAxisSize = 2 };
}  // namespace named_sharding

template <class... Parts>
void check_understood(bool condition, const Parts&... parts) {
  check(condition, "the PJRT plugin reports a result's sharding in a form that this version cannot read: ", parts...,
        ". Install the plugin that torch-systolic pins, or a later torch-systolic");
}

void check_fields(const MessageReader& message, std::string_view name, std::initializer_list<int> known) {
  for (const int64_t field : message.fields())
    check_understood(std::ranges::count(known, field) > 0, "its ", name, " has the field ", field);
}

Dims dims_of(const MessageReader& message, int field) {
  return Dims(std::span<const int64_t>(message.integers(field)));
}

bool is_permutation_below(const Dims& values, int64_t count) {
  return std::ranges::is_permutation(values, range(count));
}

bool is_grid_of(const Dims& sizes, int64_t count) {
  for (const int64_t size : sizes) count = size > 0 && count % size == 0 ? count / size : 0;
  return count == 1;
}

// Both forms put the partitions in a grid, in row-major order. They list them, or give them as a transposed range.
Dims partitions_in_grid(Dims listed, const Dims& sizes, const Dims& order, const Mesh& mesh) {
  if (listed.empty()) {
    check_understood(is_grid_of(sizes, mesh.size()) && is_permutation_below(order, std::ssize(sizes)),
                     "its devices are the range ", sizes, " in the order ", order);
    const Dims strides = contiguous_strides(sizes);
    listed = {0};
    for (const int64_t axis : order) {
      const Dims majors = listed;
      listed.clear();
      for (const int64_t major : majors) {
        for (int64_t i = 0; i < sizes[axis]; ++i) listed.push_back(major + i * strides[axis]);
      }
    }
  }
  check_understood(is_permutation_below(listed, mesh.size()), "its devices are ", listed);
  return listed;
}

// What both forms come to. A digit of a partition's place in the grid is `place / stride % size`, and the digits of a
// dimension, major first, count the tile that the partition holds along it.
struct Tiling {
  struct Digit {
    int64_t stride;
    int64_t size;
  };
  std::vector<std::vector<Digit>> digits;
  // By partition.
  Dims places;

  int64_t tile_count(int64_t dimension) const {
    int64_t count = 1;
    for (const Digit& digit : digits[dimension]) count *= digit.size;
    return count;
  }
  int64_t tile_of(int64_t partition, int64_t dimension) const {
    int64_t tile = 0;
    for (const auto& [stride, size] : digits[dimension]) tile = tile * size + places[partition] / stride % size;
    return tile;
  }
};

Tiling tiling_from_grid(const MessageReader& message, const Mesh& mesh, int64_t rank) {
  using namespace op_sharding;
  check_fields(message, "OpSharding",
               {kKind, kTileShape, kTiles, kDevices, kReplicatesLast, kMetadata, kLastKinds, kIotaSizes, kIotaOrder});
  const int64_t kind = message.integer(kKind);
  const Dims tiles = dims_of(message, kTiles);
  if (kind == kReplicated && tiles.empty()) return {};
  check_understood(kind == kTiled, "its kind is ", kind);
  const Dims last_kinds = dims_of(message, kLastKinds);
  check_understood(std::ranges::all_of(last_kinds, [](int64_t one) { return one == kReplicated; }),
                   "its last tiles are of the kinds ", last_kinds);
  const int64_t replica_axes = std::max(std::ssize(last_kinds), message.integer(kReplicatesLast));
  check_understood(std::ssize(tiles) == rank + replica_axes && is_grid_of(tiles, mesh.size()), "its tiles are ", tiles);
  Tiling tiling{{},
                inverse_permutation(partitions_in_grid(dims_of(message, kDevices), dims_of(message, kIotaSizes),
                                                       dims_of(message, kIotaOrder), mesh))};
  const Dims strides = contiguous_strides(tiles);
  for (int64_t i = 0; i < rank; ++i) tiling.digits.push_back({{strides[i], tiles[i]}});
  return tiling;
}

// An axis of XLA's mesh, or a part of one.
Tiling::Digit digit_from(const MessageReader& axis, const Dims& sizes) {
  using namespace named_sharding;
  check_fields(axis, "AxisRef", {kAxisIndex, kSubAxis});
  const int64_t index = axis.integer(kAxisIndex);
  check_understood(0 <= index && index < std::ssize(sizes), "it names axis ", index, " of the mesh ", sizes);
  const int64_t stride = contiguous_strides(sizes)[index];
  if (!axis.has(kSubAxis)) return {stride, sizes[index]};
  const MessageReader part = axis.message(kSubAxis);
  check_fields(part, "SubAxis", {kSizeBefore, kSubAxisSize});
  const int64_t before = part.integer(kSizeBefore);
  const int64_t size = part.integer(kSubAxisSize);
  check_understood(before > 0 && size > 0 && sizes[index] % before == 0 && sizes[index] / before % size == 0,
                   "it names the part (", before, ")", size, " of an axis of ", sizes[index]);
  return {stride * (sizes[index] / before / size), size};
}

// XLA's mesh need not be ours: it may merge, drop or reorder the axes.
Tiling tiling_from_names(const MessageReader& message, const Mesh& mesh, int64_t rank) {
  using namespace named_sharding;
  // Unreduced and manual axes are left out, as a tile is then no part of the result.
  check_fields(message, "NamedSharding", {kMesh, kDimensions, kReplicatedAxes, kMetadata, kReduction});
  const MessageReader grid = message.message(kMesh);
  check_fields(grid, "Mesh", {kAxes, kDevices, kIota});
  Dims sizes;
  for (const MessageReader& axis : grid.messages(kAxes)) {
    check_fields(axis, "MeshAxis", {kAxisName, kAxisSize});
    sizes.push_back(axis.integer(kAxisSize));
  }
  // A mesh with no axes stands for any, unless it names the one device that holds the result.
  const bool is_any_mesh = grid.fields().empty();
  check_understood(is_any_mesh || is_grid_of(sizes, mesh.size()), "its mesh is ", sizes);
  Tiling tiling{{}, range(mesh.size())};
  if (grid.has(kDevices) || grid.has(kIota)) {
    const MessageReader iota = grid.message(kIota);
    check_fields(iota, "IotaTransform", {kIotaSizes, kIotaOrder});
    tiling.places = inverse_permutation(
        partitions_in_grid(dims_of(grid, kDevices), dims_of(iota, kIotaSizes), dims_of(iota, kIotaOrder), mesh));
  }
  for (const MessageReader& dimension : message.messages(kDimensions)) {
    check_fields(dimension, "DimensionSharding", {kDimensionAxes, kIsClosed});
    std::vector<Tiling::Digit>& digits = tiling.digits.emplace_back();
    for (const MessageReader& axis : dimension.messages(kDimensionAxes)) digits.push_back(digit_from(axis, sizes));
  }
  check_understood(tiling.digits.empty() || std::ssize(tiling.digits) == rank, "it has ", tiling.digits.size(),
                   " dimensions, and the result ", rank);
  return tiling;
}

Tiling tiling_from(const MessageReader& message, const Mesh& mesh, int64_t rank) {
  if (!message.has(op_sharding::kNamed)) return tiling_from_grid(message, mesh, rank);
  // XLA ignores the other fields then.
  return tiling_from_names(message.message(op_sharding::kNamed), mesh, rank);
}

}  // namespace

// One step along an axis of the mesh moves to another tile along one dimension, or else to a replica.
Sharding reported_sharding(const MessageReader& op_sharding, const Mesh& mesh, const Type& type) {
  const Tiling tiling = tiling_from(op_sharding, mesh, type.rank());
  // An array with no elements is whole on every device, however XLA has cut it.
  if (tiling.digits.empty() || type.numel() == 0) return {};
  const Dims steps = contiguous_strides(mesh.axes);
  Dims tiles;
  Sharding sharding;
  for (int64_t dimension = 0; dimension < type.rank(); ++dimension) {
    tiles.push_back(tiling.tile_count(dimension));
    const auto tile_after_step = [&](int64_t axis) {
      return mesh.axes[axis] > 1 ? tiling.tile_of(steps[axis], dimension) : 0;
    };
    Dims axes = range(std::ssize(steps));
    std::ranges::sort(axes, std::greater{}, tile_after_step);
    for (const int64_t axis : axes) {
      if (tile_after_step(axis) > 0) sharding.splits.push_back({dimension, axis});
    }
  }
  bool follows_axes = sharding.fitted(mesh, type.shape) == sharding;
  for (int64_t partition = 0; follows_axes && partition < mesh.size(); ++partition) {
    const Dims start = sharding.tile_start(mesh, type.shape, partition);
    for (int64_t i = 0; i < type.rank(); ++i)
      follows_axes &= start[i] * tiles[i] == tiling.tile_of(partition, i) * type.shape[i];
  }
  check(follows_axes, "XLA cut a result of ", type, " into the tiles ", tiles, ", which do not follow the mesh's axes");
  return sharding;
}

std::vector<Sharding> reported_shardings(std::string_view program, const std::vector<Dims>& tiles, const Mesh& mesh,
                                         const std::vector<Type>& types) {
  const MessageReader module = MessageReader(program).message(kModule);
  check(module.has(kOutputSharding), "the PJRT plugin does not say how it has sharded a program's results");
  const MessageReader all = module.message(kOutputSharding);
  // One that is no tuple holds for every result.
  const std::vector<MessageReader> members = all.integer(op_sharding::kKind) == op_sharding::kTuple
                                                 ? all.messages(op_sharding::kMembers)
                                                 : std::vector(types.size(), all);
  check_understood(members.size() == types.size() && tiles.size() == types.size(), "the program has ", types.size(),
                   " results, with ", members.size(), " shardings and ", tiles.size(), " sizes");
  std::vector<Sharding> shardings;
  for (size_t i = 0; i < types.size(); ++i) {
    const Type tile = shardings.emplace_back(reported_sharding(members[i], mesh, types[i])).tile(mesh, types[i]);
    check_understood(tile.shape == tiles[i] || (tile.numel() == 0 && product(tiles[i]) == 0), "it gives each device ",
                     tile, " of ", types[i], ", but the program makes ", tiles[i]);
  }
  return shardings;
}

}  // namespace systolic::exec
