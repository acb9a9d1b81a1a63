#include "ops/support/iteration.h"

namespace systolic::ops {

Values iterate_each(const Values& state, const std::function<Value(const Value&, const Values&)>& goes_on,
                    const std::function<Values(const Value&, const Values&)>& step) {
  const Value first_round = constant(0, DType::s32);
  const Value active = goes_on(first_round, state);
  Dims shape = active.shape();
  for (const Value& array : state) shape = broadcast_shapes(shape, array.shape());
  Values carried{first_round, broadcast_to(active, shape)};
  for (const Value& array : state) carried.push_back(broadcast_to(array, shape));
  const auto arrays = [](const Values& all) { return Values(all.begin() + 2, all.end()); };
  if (product(shape) == 0) return arrays(carried);
  const auto any_active = [](const Values& now) { return amax(now[1], all_axes(now[1])); };
  return arrays(while_loop(carried, any_active, [&](const Values& now) {
    const Values stepped = step(now[0], arrays(now));
    Values next{now[0] + 1, now[1] & goes_on(now[0] + 1, stepped)};
    for (size_t i = 0; i < stepped.size(); ++i) next.push_back(where(now[1], stepped[i], now[i + 2]));
    return next;
  }));
}

}  // namespace systolic::ops
