// Moving elements between an image's channels and its pixels.
#include "ops/nn/spatial.h"

namespace systolic::ops {
namespace {

// Splits x's last three axes into the five of `parts`, reorders those, and joins them into `result`.
Value regroup(const Value& x, const Dims& parts, const Dims& order, const Dims& result) {
  const Dims batch = x.shape().first(x.rank() - 3);
  Dims axes{0};
  for (const int64_t axis : order) axes.push_back(axis + 1);
  return reshape(transpose(reshape(x, Dims{product(batch)} + parts), axes), batch + result);
}

Dims checked_image(const Value& x, int64_t factor) {
  check(x.rank() >= 3, "expects input to have at least 3 dimensions, but got input with ", x.rank(), " dimension(s)");
  check(factor > 0, "expects a positive factor, but got ", factor);
  check_value(factor < (int64_t{1} << 31), "the factor ", factor, " is too large: its square would overflow");
  return x.shape().last(3);
}

Value pixel_shuffle(const Value& x, int64_t r) {
  const Dims image = checked_image(x, r);
  check(image[0] % (r * r) == 0, "expects its input's 'channel' dimension to be divisible by the square of ",
        "upscale_factor, but input.size(-3)=", image[0], " is not divisible by ", r * r);
  const int64_t channels = image[0] / (r * r);
  return regroup(x, {channels, r, r, image[1], image[2]}, {0, 3, 1, 4, 2}, {channels, image[1] * r, image[2] * r});
}
const Lowering pixel_shuffle_op{"pixel_shuffle", pixel_shuffle, Strides::like_image};

Value pixel_unshuffle(const Value& x, int64_t r) {
  const Dims image = checked_image(x, r);
  check(image[1] % r == 0 && image[2] % r == 0, "expects height and width to be divisible by downscale_factor, but ",
        image.last(2), " are not divisible by ", r);
  return regroup(x, {image[0], image[1] / r, r, image[2] / r, r}, {0, 2, 4, 1, 3},
                 {image[0] * r * r, image[1] / r, image[2] / r});
}
const Lowering pixel_unshuffle_op{"pixel_unshuffle", pixel_unshuffle, Strides::like_image};

Value channel_shuffle(const Value& x, int64_t groups) {
  check(x.rank() > 2, "expects input with > 2 dims, but got input with sizes ", x.shape());
  check(groups > 0, "Number of groups to divide channels in must be positive. Value of groups:", groups);
  check(x.size(1) % groups == 0, "Number of channels must be divisible by groups. Got ", x.size(1), " channels and ",
        groups, " groups.");
  return reshape(swap_axes(reshape(x, x.shape().with(1, x.size(1) / groups).inserted(1, groups)), 1, 2), x.shape());
}
const Lowering channel_shuffle_op{"channel_shuffle", channel_shuffle, Strides::like_image};

}  // namespace
}  // namespace systolic::ops
