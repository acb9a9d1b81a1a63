// Primitives that combine or order the elements along axes. They compute in their input's dtype.
#pragma once

#include <functional>

#include "ir/value.h"

namespace systolic {

// On bool, add and max mean "or", and multiply and min mean "and". Only a scatter can replace.
enum class Combiner : uint8_t { add, multiply, max, min, replace };

// The scalar that combining leaves everything unchanged with.
Value identity_of(Combiner combiner, DType dtype);

// Whether reduced axes stay, with size 1.
inline constexpr bool keep_dims = true;

// Axes may be negative. No axes means no reduction.
Value reduce(Combiner combiner, const Value& x, const Dims& axes, bool keep = false);
inline Value sum(const Value& x, const Dims& axes, bool keep = false) { return reduce(Combiner::add, x, axes, keep); }
inline Value prod(const Value& x, const Dims& axes, bool keep = false) {
  return reduce(Combiner::multiply, x, axes, keep);
}
inline Value amax(const Value& x, const Dims& axes, bool keep = false) { return reduce(Combiner::max, x, axes, keep); }
inline Value amin(const Value& x, const Dims& axes, bool keep = false) { return reduce(Combiner::min, x, axes, keep); }
inline Dims all_axes(const Value& x) { return range(x.rank()); }

// Takes two sets of scalars, one scalar for each array. It must be associative, and can use no Value from outside.
using Reducer = std::function<Values(const Values& a, const Values& b)>;

// Reduces arrays of one shape together, as argmax does values and their indices.
Values reduce(const Reducer& reducer, const Values& xs, const Values& identities, const Dims& axes, bool keep = false);

// One entry for each axis. A list left empty means 1 (strides, dilations) or 0 (padding) throughout.
struct Window {
  Dims sizes;
  Dims strides = {};
  Dims pad_before = {};
  Dims pad_after = {};
  // Spreads the window's taps apart.
  Dims dilations = {};
  // Spreads the input's elements apart.
  Dims input_dilations = {};

  // With every list filled in, and checked against `sizes`.
  Window complete() const;
  // How many windows fit along each axis of an input. The Window must be complete.
  Dims positions(const Dims& input_sizes) const;
};

// Padding counts as the identity.
Value reduce_window(Combiner combiner, const Value& x, const Window& window);
Values reduce_window(const Reducer& reducer, const Values& xs, const Values& identities, const Window& window);

// A Reducer over (value, position) that agrees with the CPU's scan: the first largest element, or else the last NaN.
Values first_maximum(const Values& a, const Values& b);
Values first_maximum_identities(DType dtype);
// The gradient of a max pool: adds each of `sources` at the first largest element of its window of x. No dilations.
Value scatter_to_window_maxima(const Value& x, const Value& sources, const Window& window);

// Whether the scalars `a` belong strictly before `b`. It can use no Value from outside.
using Precedes = std::function<Value(const Values& a, const Values& b)>;

// Sorts arrays of one shape together. Stable.
Values sort(const Values& xs, int64_t axis, const Precedes& precedes);

// The k largest along the last axis in the total order, largest first, and their int32 indices.
std::pair<Value, Value> top_k(const Value& x, int64_t k);

}  // namespace systolic
