#include "estimate/layout.h"

#include <algorithm>
#include <bit>

namespace systolic::estimate {
namespace {

constexpr int64_t kLanes = 128;
constexpr int64_t kSublanes = 8;
// A sublane holds 32 bits, so narrower elements share one.
constexpr int64_t kSublaneBytes = 4;

int64_t rounded_up(int64_t size, int64_t tile) { return ceil_div(size, tile) * tile; }

// A few rows get a lower tile.
int64_t padded_rows(int64_t rows, DType dtype) {
  const int64_t fewest = ceil_div(kSublaneBytes, byte_width(dtype));
  return rounded_up(rows, std::clamp(static_cast<int64_t>(std::bit_ceil<uint64_t>(rows)), fewest, kSublanes));
}

}  // namespace

int64_t padded_bytes(const Type& type) {
  const int64_t numel = type.numel();
  if (numel == 0) return 0;
  int64_t least = type.rank() < 2 ? padded_rows(ceil_div(numel, kLanes), type.dtype) * kLanes : INT64_MAX;
  for (int64_t minor = 0; minor < type.rank(); ++minor) {
    for (int64_t second = 0; second < type.rank(); ++second) {
      if (second == minor) continue;
      const int64_t columns = type.shape[minor];
      const int64_t rows = type.shape[second];
      least = std::min(least, numel / columns / rows * rounded_up(columns, kLanes) * padded_rows(rows, type.dtype));
    }
  }
  return least * byte_width(type.dtype);
}

}  // namespace systolic::estimate
