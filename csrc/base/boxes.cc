#include "base/boxes.h"

#include <cstring>
#include <numeric>

namespace systolic {

void copy_box(const Type& box, const BoxAt<const char>& from, const BoxAt<char>& to) {
  const int64_t width = byte_width(box.dtype);
  const Dims from_strides = contiguous_strides(from.shape);
  const Dims to_strides = contiguous_strides(to.shape);
  const int64_t from_first = std::inner_product(from.start.begin(), from.start.end(), from_strides.begin(), int64_t{0});
  const int64_t to_first = std::inner_product(to.start.begin(), to.start.end(), to_strides.begin(), int64_t{0});
  // Axes that are whole on both sides go in one piece with the last one that is not.
  int64_t last = std::max<int64_t>(box.rank() - 1, 0);
  while (last > 0 && from.shape[last] == box.shape[last] && to.shape[last] == box.shape[last]) --last;
  const int64_t piece_bytes = product(box.shape.from(last)) * width;
  for (int64_t piece = 0, pieces = product(box.shape.first(last)); piece < pieces; ++piece) {
    int64_t source = from_first;
    int64_t target = to_first;
    for (int64_t axis = last - 1, rest = piece; axis >= 0; rest /= box.shape[axis--]) {
      source += rest % box.shape[axis] * from_strides[axis];
      target += rest % box.shape[axis] * to_strides[axis];
    }
    std::memcpy(to.array + target * width, from.array + source * width, piece_bytes);
  }
}

}  // namespace systolic
