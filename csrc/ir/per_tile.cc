#include "ir/per_tile.h"

namespace systolic {

Values per_tile(const Mesh& mesh, const attributes::PerTile& shardings, const Values& operands,
                const std::vector<Type>& result_types, const Body& body) {
  const auto tiles_of = [&](const std::vector<Sharding>& all, std::vector<Type> types) {
    for (size_t i = 0; i < types.size(); ++i) types[i] = all[i].tile(mesh, types[i]);
    return types;
  };
  const Function function = trace(tiles_of(shardings.operands, types_of(operands)), body);
  check(function.captures.empty() && function.result_types == tiles_of(shardings.results, result_types),
        "a function of tiles must compute the tiles of its results from its operands alone");
  return make_nodes(Op::custom_call, result_types, operands, pack(shardings), {function.program});
}

}  // namespace systolic
