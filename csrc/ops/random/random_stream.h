#pragma once

#include "ir/value.h"

namespace systolic::ops {

// How far one draw moves a generator. PyTorch's own helpers expect offsets to be multiples of 4, as on CUDA.
inline constexpr uint64_t kOffsetPerDraw = 4;

// While one of these lives, its thread draws from a generator whose state is data, not numbers that the host knows.
// The bits are those that a real generator in that state would give. It needs the Lock.
class RandomStream {
 public:
  // Both are uint64 scalars.
  RandomStream(Value seed, Value offset);
  RandomStream(const RandomStream&) = delete;
  RandomStream& operator=(const RandomStream&) = delete;
  ~RandomStream();

  // This thread's innermost, or null.
  static RandomStream* current();

  const Value& seed() const { return seed_; }
  // Where the next draw will be.
  Value offset() const;
  uint64_t draws() const { return draws_; }
  void advance() { ++draws_; }
  void move_to(uint64_t draws) { draws_ = draws; }

 private:
  Value seed_;
  Value first_offset_;
  uint64_t draws_ = 0;
  RandomStream* outer_;
};

}  // namespace systolic::ops
