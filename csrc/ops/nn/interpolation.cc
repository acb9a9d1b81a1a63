// F.interpolate. Every mode is separable, so an image is resized along one axis after another.
#include <cmath>
#include <numbers>

#include "ops/nn/resampling.h"

namespace systolic::ops {
namespace {

enum class Mode : uint8_t { nearest, nearest_exact, linear, cubic, smooth_linear, smooth_cubic, smooth_lanczos };

bool is_nearest(Mode mode) { return mode <= Mode::nearest_exact; }
// The antialiased modes, whose filters widen when they shrink an image.
bool is_smooth(Mode mode) { return mode >= Mode::smooth_linear; }

int64_t filter_radius(Mode mode) {
  if (mode == Mode::smooth_lanczos) return 3;
  return mode == Mode::cubic || mode == Mode::smooth_cubic ? 2 : 1;
}

Value sinc(const Value& x) { return where(eq(x, 0), 1, sin(x * std::numbers::pi) / (x * std::numbers::pi)); }

// The weight of an input that lies `distance` away.
Value filter(Mode mode, const Value& distance) {
  switch (mode) {
    case Mode::cubic: return cubic_weight(distance, kCubicSharpness);
    case Mode::smooth_cubic: return cubic_weight(distance, -0.5);
    case Mode::smooth_lanczos: return where(distance < 3, sinc(distance) * sinc(distance / 3), 0);
    default: return maximum(1 - distance, 0);
  }
}

// Resizing along one axis.
struct Resize {
  Mode mode;
  int64_t from;
  int64_t to;
  bool align_corners;
  std::optional<double> factor;

  // Inputs for each output, rounded as on the CPU, since that can decide which input is the nearest.
  double step(DType dtype) const {
    double exact = factor.value_or(0) > 0 ? 1 / *factor : static_cast<double>(from) / static_cast<double>(to);
    if (align_corners) exact = to > 1 ? static_cast<double>(from - 1) / static_cast<double>(to - 1) : 0;
    return dtype == DType::f64 ? exact : static_cast<float>(exact);
  }

  // Whether each input just appears to / from times in a row.
  bool repeats() const {
    if (!is_nearest(mode)) return to == from && (mode != Mode::cubic || step(DType::f32) == 1 || to == 1);
    if (mode == Mode::nearest && (to == from || to == 2 * from)) return true;
    // A step that was rounded down makes some outputs take the input before.
    const double ratio = static_cast<double>(from) / static_cast<double>(to);
    return to % from == 0 && step(DType::f32) == static_cast<float>(ratio) && step(DType::f32) >= ratio;
  }

  Value nearest_sources() const {
    const Value i = iota(to, DType::f32);
    return minimum(((mode == Mode::nearest ? i : i + 0.5) * step(DType::f32)).to(DType::s32), from - 1);
  }

  // Taps that fall outside repeat the edge.
  Taps point_taps(DType dtype) const {
    const Value i = iota({to, 1}, 0, dtype);
    Value center = align_corners ? i * step(dtype) : (i + 0.5) * step(dtype) - 0.5;
    if (mode == Mode::linear) center = maximum(center, 0);
    const Value base = minimum(floor(center), from - 1);
    const Value offsets = iota(2 * filter_radius(mode)) - (filter_radius(mode) - 1);
    return {clamp(base.to(DType::s32) + offsets, 0, from - 1), filter(mode, abs(offsets - clamp(center - base, 0, 1)))};
  }

  // Taps that fall outside are left out, and the others share their weight.
  Taps smooth_taps(DType dtype) const {
    const double stretch = std::max(step(dtype), 1.0);
    const double radius = static_cast<double>(filter_radius(mode)) * stretch;
    const Value center = (iota({to, 1}, 0, dtype) + 0.5) * step(dtype);
    const int64_t count = std::min(2 * static_cast<int64_t>(std::ceil(radius)) + 1, from);
    const Value sources = maximum((center - radius + 0.5).to(DType::s32), 0) + iota(count);
    const Value inside = sources < minimum((center + radius + 0.5).to(DType::s32), from);
    const Value weights = where(inside, filter(mode, abs((sources - center + 0.5) * (1 / stretch))), 0);
    const Value total = sum(weights, {1}, keep_dims);
    return {minimum(sources, from - 1), where(eq(total, 0), weights, weights / total)};
  }

  Taps taps(DType dtype) const {
    if (is_nearest(mode)) return {unsqueeze(nearest_sources(), 1), full({to, 1}, 1, dtype)};
    return is_smooth(mode) ? smooth_taps(dtype) : point_taps(dtype);
  }
};

// Gives the weights of all the taps that share a source to the first of them.
Value merged_weights(const Taps& taps) {
  const Value same = eq(unsqueeze(taps.sources, 2), unsqueeze(taps.sources, 1));
  const Value is_repeat = amax(same & (iota(same.shape(), 2) < iota(same.shape(), 1)), {2});
  return where(is_repeat, 0, sum(where(same, unsqueeze(taps.weights, 1), 0), {2}));
}

// The CPU resizes bytes in fixed point, with as many fraction bits as keep the weights within int16.
Value resample_bytes(const Value& x, int64_t axis, const Resize& resize) {
  constexpr int64_t kMostBits = 22;
  const Taps taps = resize.taps(DType::f64);
  const Value weights = is_smooth(resize.mode) ? taps.weights : merged_weights(taps);
  const Value largest = amax(maximum(weights, taps.weights), {0, 1});
  const Value fits = largest * shift_left(2, iota(kMostBits)) + 0.5 < (1 << 15);
  const Value bits = sum(fits.to(DType::s32), {0});
  const Value one = shift_left(1, bits);
  const Value fixed = (weights * one + where(weights < 0, -0.5, full_like(weights, 0.5))).to(DType::s32);
  const Value sums = resample(x.to(DType::s32), axis, {taps.sources, fixed});
  return clamp(shift_right_signed(sums + one / 2, bits), 0, 255).to(DType::u8);
}

// An axis that only repeats is left to repeat_each, which does them all at once.
Value resize_axis(const Value& x, int64_t axis, const Resize& resize) {
  if (resize.repeats()) return x;
  if (is_nearest(resize.mode)) return take(x, resize.nearest_sources(), axis);
  if (x.dtype() == DType::u8) return resample_bytes(x, axis, resize);
  return resample(widen(x), axis, resize.taps(compute_type(x.dtype())));
}

// One for each spatial axis.
using Factors = std::initializer_list<std::optional<double>>;

std::vector<Resize> resizes(Mode mode, const Dims& input, const Dims& sizes, bool align_corners, Factors factors) {
  check(
      sizes.size() == factors.size() && input.size() == sizes.size() + 2 && std::ranges::min(sizes + input.from(2)) > 0,
      "cannot resize an input of sizes ", input, " to ", sizes);
  std::vector<Resize> all;
  for (const std::optional<double>& factor : factors) {
    all.push_back({mode, input[2 + all.size()], sizes[all.size()], align_corners, factor});
  }
  return all;
}

// How often each element repeats along each axis of the input.
Dims repeat_counts(const std::vector<Resize>& all) {
  Dims counts{1, 1};
  for (const Resize& resize : all) counts.push_back(resize.repeats() ? resize.to / resize.from : 1);
  return counts;
}

template <Mode mode, class... Factor>
Value interpolate(const Value& x, const Dims& sizes, bool align_corners, Factor... factors) {
  check_dtype(is_floating(x.dtype()) || (x.dtype() == DType::u8 && (is_nearest(mode) || sizes.size() == 2)), x.dtype());
  const std::vector<Resize> all = resizes(mode, x.shape(), sizes, align_corners, {factors...});
  Value y = x;
  // The last axis first, which matters for bytes: they are rounded after each axis.
  for (int64_t axis = x.rank() - 1; axis >= 2; --axis) y = resize_axis(y, axis, all[axis - 2]);
  return repeat_each(y.to(x.dtype()), repeat_counts(all));
}

template <Mode mode, class... Factor>
Value interpolate_backward(const Value& grad, const Dims& sizes, const Dims& input, bool align_corners,
                           Factor... factors) {
  check_dtype(is_floating(grad.dtype()), grad.dtype());
  const std::vector<Resize> all = resizes(mode, input, sizes, align_corners, {factors...});
  check_gradient(grad, {grad.dtype(), with_last(input, sizes)});
  Value g = sum_runs(widen(grad), repeat_counts(all));
  for (const int64_t axis : range(2, grad.rank())) {
    const Resize& resize = all[axis - 2];
    if (!resize.repeats()) g = resample_backward(g, axis, resize.taps(g.dtype()), resize.from);
  }
  return g.to(grad.dtype());
}

// Registers an op and its backward. `Factor` is repeated for each spatial axis.
template <Mode mode, class... Factor>
struct Interpolation {
  explicit Interpolation(std::string_view name) {
    const std::string backward = text(name, "_backward");
    if constexpr (mode <= Mode::nearest_exact) {
      Lowering{name, [](const Value& x, const Dims& sizes, Factor... factors) {
                 return interpolate<mode>(x, sizes, false, factors...);
               }};
      Lowering{backward, [](const Value& grad, const Dims& sizes, const Dims& input, Factor... factors) {
                 return interpolate_backward<mode>(grad, sizes, input, false, factors...);
               }};
    } else {
      Lowering{name, interpolate<mode, Factor...>};
      Lowering{backward, interpolate_backward<mode, Factor...>};
    }
  }
};

using F = std::optional<double>;
const Interpolation<Mode::nearest, F> nearest1d{"upsample_nearest1d"};
const Interpolation<Mode::nearest, F, F> nearest2d{"upsample_nearest2d"};
const Interpolation<Mode::nearest, F, F, F> nearest3d{"upsample_nearest3d"};
const Interpolation<Mode::nearest_exact, F> nearest_exact1d{"_upsample_nearest_exact1d"};
const Interpolation<Mode::nearest_exact, F, F> nearest_exact2d{"_upsample_nearest_exact2d"};
const Interpolation<Mode::nearest_exact, F, F, F> nearest_exact3d{"_upsample_nearest_exact3d"};
const Interpolation<Mode::linear, F> linear{"upsample_linear1d"};
const Interpolation<Mode::linear, F, F> bilinear{"upsample_bilinear2d"};
const Interpolation<Mode::linear, F, F, F> trilinear{"upsample_trilinear3d"};
const Interpolation<Mode::cubic, F, F> bicubic{"upsample_bicubic2d"};
const Interpolation<Mode::smooth_linear, F, F> smooth_bilinear{"_upsample_bilinear2d_aa"};
const Interpolation<Mode::smooth_cubic, F, F> smooth_bicubic{"_upsample_bicubic2d_aa"};
const Interpolation<Mode::smooth_lanczos, F, F> smooth_lanczos{"_upsample_lanczos2d_aa"};

}  // namespace
}  // namespace systolic::ops
