// Where a padded array keeps its real elements.
//
// An axis of varying size has a capacity. On a plain axis the real elements come first. But a reshape that merges
// [batch, length] into one axis would have to move every row to keep that so; such an axis instead remembers its
// factors, and has holes. An axis is laid out by its symbol alone, so the operands of an op always agree, and only ops
// that care about positions have to close the holes.
#pragma once

#include <map>

#include "ir/number.h"
#include "passes/padding/sized_program.h"

namespace systolic::padding {

// Thrown for a step that the pass cannot pad.
struct Unpaddable {};

inline void expect(bool condition) {
  if (!condition) throw Unpaddable{};
}

struct Factor {
  Size size;
  int64_t capacity;
  friend bool operator==(const Factor&, const Factor&) = default;
};
// Outermost first.
using Factors = SmallVector<Factor, 3>;

// Axes of a reshape's input and of its result that hold the same elements.
struct Group {
  Sizes from;
  Sizes to;
};
SmallVector<Group, 6> groups_of(Sizes from, Sizes to);

// What fills the padding. It is as harmful as can be, so that an op which lets it through is noticed.
Value poison(DType dtype);

class Geometry {
 public:
  // `buckets` are by symbol. A size that is a product takes its capacity from its factors instead.
  Geometry(const SizedProgram& sized, std::vector<int64_t> buckets);

  int64_t capacity(const Size& size) const { return size.varies() ? capacities_[size.symbol] : size.value; }
  Dims capacities(Sizes shape) const;
  // The layout of several axes taken as one.
  Factors factors(Sizes axes) const;
  Factors factors(const Size& size) const { return factors({&size, 1}); }

  // The true number: an input of the program if it varies. A float is given by its bits.
  Value scalar(const Size& size, DType dtype = DType::s32);
  // The symbol whose scalar() that is, or 0.
  uint32_t symbol_of(const Value& scalar) const;
  // Each position's true index. It means nothing in the padding.
  Value indices(const Factors& layout);

  // x with `fill` in the padding of `axes`.
  Value masked(const Value& x, Sizes shape, const Dims& axes, const Operand& fill);
  // Whether a position is real as far as `axes` go. It broadcasts to the array; undefined if none of them varies.
  Value is_real(Sizes shape, const Dims& axes);

  // Closes the holes of `axes`.
  Value plain(const Value& x, Sizes shape, const Dims& axes);
  // The inverse, from plain `axes` of any capacity.
  Value settled(const Value& x, Sizes shape, const Dims& axes);
  Value relaid(const Value& x, int64_t axis, const Factors& from, const Factors& to);

 private:
  void learn_factors(const Size& whole, Sizes parts);
  Value is_real(const Size& size);

  // All by symbol.
  std::vector<int64_t> buckets_;
  std::vector<int64_t> capacities_;
  std::vector<Sizes> parts_;
  Values real_positions_;
  std::map<std::pair<uint32_t, DType>, Value> scalars_;
};

int64_t capacity_of(const Factors& layout);
// The layout of an axis with no holes, for relaid().
inline Factors prefix(int64_t capacity) { return {{fixed(capacity), capacity}}; }

}  // namespace systolic::padding
