// The primitives that combine elements. They must first make the padding neutral.
#include "ir/control.h"
#include "ir/elementwise.h"
#include "ir/kernels.h"
#include "ir/structure.h"
#include "passes/padding/rules.h"

namespace systolic::padding {
namespace {

// The arrays that a primitive with several results works on together come first among its inputs.
std::span<const Padded> alike(std::span<const Padded> arrays) {
  for (const Padded& one : arrays) expect(std::ranges::equal(one.shape, arrays[0].shape));
  return arrays;
}

Values call_region(const Site& site, const Values& arguments, std::vector<Type> result_types) {
  return call({site.step.instruction.functions[0], {}, std::move(result_types)}, arguments);
}

Reducer reducer_of(const Site& site) {
  return [&site](Values a, const Values& b) {
    std::vector<Type> types = types_of(a);
    a.insert(a.end(), b.begin(), b.end());
    return call_region(site, a, std::move(types));
  };
}

// Moves the end of axis i's padding so that exactly `count` windows fit along `size` elements.
void fit_windows(Window& window, size_t i, int64_t size, int64_t count) {
  const int64_t needed = (count - 1) * window.strides[i] + (window.sizes[i] - 1) * window.dilations[i] + 1;
  window.pad_after[i] = needed - window.pad_before[i] - ((size - 1) * window.input_dilations[i] + 1);
}

bool is_pointwise(const Window& window, size_t i) {
  return window.sizes[i] == 1 && window.strides[i] == 1 && window.pad_before[i] == 0 && window.pad_after[i] == 0 &&
         window.input_dilations[i] == 1;
}

// Adapts a window to a padded array. Returns the axes along which it slides over padding.
Dims adapt(Window& window, const Padded& x) {
  Dims sliding;
  for (const int64_t axis : x.axes()) {
    if (!x.shape[axis].varies() || is_pointwise(window, axis)) continue;
    sliding.push_back(axis);
    if (is_scan(window, axis, x.shape[axis].value)) {
      resize_scan(window, axis, x.value.size(axis));
    } else {
      // How a pool's last window is padded follows the size. This is the most that it can be.
      window.pad_after[axis] = std::max(window.pad_after[axis], (window.sizes[axis] - 1) * window.dilations[axis]);
    }
  }
  return sliding;
}

Value neutral_and_plain(const Site& site, const Padded& x, const Dims& axes, const Operand& neutral) {
  return site.geometry.plain(site.geometry.masked(x.value, x.shape, axes, neutral), x.shape, axes);
}

}  // namespace

bool is_scan(const Window& window, int64_t axis, int64_t size) {
  return window.sizes[axis] == size && window.pad_before[axis] + window.pad_after[axis] == size - 1 &&
         window.pad_before[axis] * window.pad_after[axis] == 0 && window.strides[axis] == 1 &&
         window.dilations[axis] == 1 && window.input_dilations[axis] == 1;
}

void resize_scan(Window& window, int64_t axis, int64_t size) {
  window.sizes[axis] = size;
  (window.pad_after[axis] == 0 ? window.pad_before : window.pad_after)[axis] = size - 1;
}

Value padded_reduce(const Site& site) {
  const Padded& x = site.inputs[0];
  const Value& identity = site.inputs[1].value;
  return site.again({site.geometry.masked(x.value, x.shape, site.as<attributes::Reduce>().axes, identity), identity});
}

Value padded_dot(const Site& site) {
  const DotAxes axes = site.as<attributes::Dot>().axes;
  const Padded& a = site.inputs[0];
  const Padded& b = site.inputs[1];
  // Both sides, since 0 times NaN is NaN.
  return site.again({site.geometry.masked(a.value, a.shape, axes.a_contracting, 0),
                     site.geometry.masked(b.value, b.shape, axes.b_contracting, 0)});
}

Value padded_reduce_window(const Site& site) {
  auto [combiner, window] = site.as<attributes::ReduceWindow>();
  const Dims sliding = adapt(window, site.inputs[0]);
  const Value x = neutral_and_plain(site, site.inputs[0], sliding, site.inputs[1].value);
  return site.geometry.settled(reduce_window(combiner, x, window), site.step.shape, sliding);
}

Results padded_reduce_window_many(const Site& site) {
  auto window = site.as<Window>();
  const auto arrays = alike(site.inputs.first(site.inputs.size() / 2));
  const Dims sliding = adapt(window, arrays[0]);
  Values xs;
  Values identities;
  for (size_t i = 0; i < arrays.size(); ++i) {
    identities.push_back(site.inputs[arrays.size() + i].value);
    xs.push_back(neutral_and_plain(site, arrays[i], sliding, identities.back()));
  }
  return {reduce_window(reducer_of(site), xs, identities, window), sliding};
}

Value padded_select_and_scatter(const Site& site) {
  auto window = site.as<Window>();
  const Padded& x = site.inputs[0];
  const Padded& sources = site.inputs[1];
  Dims sliding;
  for (const int64_t axis : x.axes()) {
    if (x.shape[axis] == sources.shape[axis] && is_pointwise(window, axis)) continue;
    sliding.push_back(axis);
    if (x.shape[axis].varies() || sources.shape[axis].varies())
      fit_windows(window, axis, x.value.size(axis), sources.value.size(axis));
    window.pad_after[axis] = std::max<int64_t>(window.pad_after[axis], 0);
  }
  // The first of equal elements is chosen, so the padding loses even to -inf.
  const Value input = neutral_and_plain(site, x, sliding, lowest(site.dtype()));
  const Value given = neutral_and_plain(site, sources, sliding, 0);
  Dims missing = window.positions(input.shape());
  for (const int64_t axis : x.axes()) missing[axis] -= given.size(axis);
  const Value result = scatter_to_window_maxima(input, pad(given, 0, Dims::filled(x.rank(), 0), missing), window);
  return site.geometry.settled(result, x.shape, sliding);
}

Value padded_convolution(const Site& site) {
  auto [how, precision] = site.as<attributes::Convolve>();
  const ConvolutionAxes& axes = how.axes;
  const Padded& x = site.inputs[0];
  const Padded& kernel = site.inputs[1];
  const Sizes shape = site.step.shape;
  // Groups are found by position.
  const bool varies_by_group = (how.feature_groups > 1 && x.shape[axes.input[1]].varies()) ||
                               (how.batch_groups > 1 && x.shape[axes.input[0]].varies()) ||
                               (how.feature_groups * how.batch_groups > 1 && kernel.shape[axes.kernel[0]].varies());
  expect(!varies_by_group && (how.feature_groups > 1 || x.shape[axes.input[1]] == kernel.shape[axes.kernel[1]]) &&
         (how.batch_groups > 1 || x.shape[axes.input[0]] == shape[axes.output[0]]) &&
         kernel.shape[axes.kernel[0]] == shape[axes.output[1]]);

  const auto prepared = [&](const Padded& array, const Dims& roles) {
    return site.geometry.plain(site.geometry.masked(array.value, array.shape, roles.from(1), 0), array.shape,
                               roles.from(2));
  };
  const Value input = prepared(x, axes.input);
  const Value filter = prepared(kernel, axes.kernel);
  for (size_t i = 0; i < how.window.sizes.size(); ++i) {
    const Size& positions = shape[axes.output[i + 2]];
    if (!x.shape[axes.input[i + 2]].varies() && !kernel.shape[axes.kernel[i + 2]].varies() && !positions.varies())
      continue;
    how.window.sizes[i] = filter.size(axes.kernel[i + 2]);
    fit_windows(how.window, i, input.size(axes.input[i + 2]), site.geometry.capacity(positions));
  }
  return site.geometry.settled(convolution(input, filter, how, precision, site.dtype()), shape, axes.output.from(2));
}

Results padded_reduce_many(const Site& site) {
  const Dims axes = site.as<attributes::Axes>().axes;
  const auto arrays = alike(site.inputs.first(site.inputs.size() / 2));
  Values xs;
  Values identities;
  for (size_t i = 0; i < arrays.size(); ++i) {
    identities.push_back(site.inputs[arrays.size() + i].value);
    xs.push_back(site.geometry.masked(arrays[i].value, arrays[i].shape, axes, identities.back()));
  }
  return {reduce(reducer_of(site), xs, identities, axes)};
}

Results padded_sort(const Site& site) {
  const int64_t axis = site.as<attributes::Axis>().axis;
  const Padded& first = alike(site.inputs)[0];
  Values xs = site.values();
  const size_t count = xs.size();
  const Value real = site.geometry.is_real(first.shape, {axis});
  if (real.defined()) xs.push_back(broadcast_to(real, first.value.shape()));
  Values sorted = sort(xs, axis, [&](const Values& a, const Values& b) {
    Values pairs;
    for (size_t i = 0; i < count; ++i) pairs.insert(pairs.end(), {a[i], b[i]});
    const Value precedes = call_region(site, pairs, {{DType::pred, {}}})[0];
    return real.defined() ? a.back() & (~b.back() | precedes) : precedes;
  });
  sorted.resize(count);
  return {sorted, {axis}};
}

Results padded_top_k(const Site& site) {
  const Padded& x = site.inputs[0];
  const int64_t last = x.rank() - 1;
  // Ties go to the earlier element. In the total order, only a NaN with every bit set comes below all floats.
  const DType dtype = x.value.dtype();
  const Value least = is_floating(dtype) ? bitcast(constant(-1, signed_type(byte_width(dtype))), dtype) : lowest(dtype);
  const auto [values, indices] = top_k(neutral_and_plain(site, x, {last}, least), site.as<attributes::TopK>().k);
  return {{values, indices}, {last}};
}

}  // namespace systolic::padding
