#include "ir/collective.h"

#include <array>

#include "ir/attributes.h"
#include "ir/flat_rows.h"
#include "ir/structure.h"

namespace systolic {
namespace {

using Kind = Collective::Kind;

Type result_type(const Collective& how, Type type) {
  if (how.kind == Kind::all_reduce) return type;
  check(type.rank() > 0, name_of(how.kind), " needs a tensor that has a dimension");
  check(how.kind == Kind::all_gather || type.shape[0] % how.group_size == 0, name_of(how.kind), " cannot split ", type,
        " among ", how.group_size, " ranks");
  if (how.kind == Kind::all_gather) type.shape[0] *= how.group_size;
  if (how.kind == Kind::reduce_scatter) type.shape[0] /= how.group_size;
  return type;
}

Value exchanged(const Collective& how, const Value& x) {
  return make_nodes(Op::collective, {result_type(how, x.type())}, {&x, 1}, pack(how))[0];
}

// Long flat shards travel as whole tiles. Otherwise the TPU compiler can take minutes over an all_gather, and turns a
// reduce_scatter into an all_reduce, which moves twice as much.
Value exchanged_as_tiles(const Collective& how, const Value& flat, int64_t shard) {
  constexpr int64_t kTile = 8 * kLanes;
  const int64_t padding = ceil_div(shard, kTile) * kTile - shard;
  const Value padded = padding == 0 ? flat : join_columns({flat}, flat.numel() / shard, padding);
  const Value moved = flatten(exchanged(how, reshape(padded, {padded.numel() / kLanes, kLanes})));
  return padding == 0 ? moved : split_columns(moved, moved.numel() / (shard + padding), {shard})[0];
}

}  // namespace

Value collective(const Collective& how, const Value& x) {
  Dims members = how.groups;
  std::ranges::sort(members);
  check(how.group_size > 0 && members == range(std::ssize(how.devices)) && std::ssize(members) % how.group_size == 0,
        "groups of ", how.group_size, " from ", how.groups, " do not cover ", how.devices.size(), " devices");
  const int64_t shard = std::min(x.numel(), result_type(how, x.type()).numel());
  const bool is_sharded = how.kind == Kind::all_gather || how.kind == Kind::reduce_scatter;
  return is_sharded && x.rank() == 1 && is_long_row(shard) ? exchanged_as_tiles(how, x, shard) : exchanged(how, x);
}

std::vector<Collective> collectives_in(const Program& program) {
  std::vector<Collective> found;
  for (const Instruction& instruction : program.instructions()) {
    for (const auto& function : instruction.functions) {
      check(!function->has_collective(), "a collective cannot be part of a traced function");
    }
    if (instruction.op == Op::collective) found.push_back(instruction.as<Collective>());
  }
  return found;
}

std::string_view name_of(Kind kind) {
  constexpr std::array<std::string_view, 4> kNames{"all_reduce", "all_gather", "reduce_scatter", "all_to_all"};
  return kNames[static_cast<size_t>(kind)];
}

Dims replica_devices(const Program& program) {
  if (!program.has_collective()) return {};
  const std::vector<Collective> all = collectives_in(program);
  const Dims& devices = all.front().devices;
  for (const Collective& one : all) {
    check(one.devices == devices, "one program cannot run on both the devices ", devices, " and ", one.devices);
  }
  return devices;
}

}  // namespace systolic
