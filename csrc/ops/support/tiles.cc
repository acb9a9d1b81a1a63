#include "ops/support/tiles.h"

namespace systolic::ops {

Value Tile::write_to(const Value& all, int64_t axis, const Value& part) const {
  if (!may_overlap()) return part;
  const Value is_written = broadcast_in_dim(is_new(), part.shape(), {axis});
  return dynamic_update_axis(all, where(is_written, part, of(all, axis)), axis, start_);
}

Values for_tiles(int64_t length, int64_t size, const Value& wanted, const Values& state, const TileBody& body) {
  const Value zero = constant(0, DType::s32);
  if (size == length) return body(Tile(length, size, zero), state);
  const auto first_wanted_from = [&](const Value& start) {
    return wanted.defined() ? amin(where(wanted & (iota(length) >= start), iota(length), length), {0}) : start;
  };
  Values placed = state;
  placed.push_back(first_wanted_from(zero));
  placed = while_loop(
      placed, [&](const Values& now) { return now.back() < length; },
      [&](const Values& now) {
        const Value index = now.back() / size;
        Values next = body(Tile(length, size, index), Values(now.begin(), now.end() - 1));
        next.push_back(first_wanted_from((index + 1) * size));
        return next;
      });
  placed.pop_back();
  return placed;
}

}  // namespace systolic::ops
