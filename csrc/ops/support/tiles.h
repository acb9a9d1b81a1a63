// Loops that work through a long axis in tiles of one size, so that memory does not follow its length.
#pragma once

#include "ops/support/lowering.h"

namespace systolic::ops {

// One of the equal tiles that cover an axis. The last may be moved back to fit, and then overlaps the one before.
class Tile {
 public:
  Tile(int64_t length, int64_t size, const Value& index)
      : length_(length), size_(size), index_(index), start_(minimum(index * size, length - size)) {}

  const Value& index() const { return index_; }
  Value end() const { return start_ + size_; }
  Value positions() const { return size_ == length_ ? iota(size_) : iota(size_) + start_; }
  // Whether the length is a multiple of the size is not asked, since lengths that change should share a program.
  bool may_overlap() const { return size_ != length_; }
  // False where the tile before has been.
  Value is_new() const { return positions() >= index_ * size_; }

  // An axis of size 1 is broadcast, and so stays whole.
  Value of(const Value& x, int64_t axis) const {
    return x.size(axis) == 1 ? x : dynamic_slice_axis(x, axis, start_, size_);
  }
  Value add_to(const Value& total, int64_t axis, const Value& part) const {
    return dynamic_update_axis(total, of(total, axis) + part, axis, start_);
  }
  // Leaves what the tile before has written.
  Value write_to(const Value& all, int64_t axis, const Value& part) const;

 private:
  int64_t length_;
  int64_t size_;
  Value index_;
  Value start_;
};

using TileBody = std::function<Values(const Tile&, const Values& state)>;

// Runs `body` on each tile of an axis. If `wanted` is defined it has a bool for each position, and tiles that hold
// none are skipped.
Values for_tiles(int64_t length, int64_t size, const Value& wanted, const Values& state, const TileBody& body);

}  // namespace systolic::ops
