#include "ir/weights.h"

#include "ir/attributes.h"

namespace systolic {
namespace {

struct WeightRead {
  attributes::Constraint constraint;
  WeightUse use;
};

}  // namespace

Value read_as_weight(const Value& weight, int64_t mesh, const Sharding& sharding, const WeightUse& use) {
  return make_node(Op::constraint, weight.type(), weight, pack(WeightRead{{mesh, sharding}, use}));
}

std::optional<WeightUse> weight_use(Op op, std::span<const int64_t> words) {
  if (op != Op::constraint || pack(unpack<attributes::Constraint>(op, words)).size() == words.size())
    return std::nullopt;
  return unpack<WeightRead>(op, words).use;
}

}  // namespace systolic
