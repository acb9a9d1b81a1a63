#include "ir/integers.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "ir/attributes.h"

namespace systolic::integers {
namespace {

constexpr int64_t kMostElements = 1 << 22;

// Calls `visit` with the offset of each element, in row-major order.
template <class Visit>
void for_each_offset(std::span<const int64_t> shape, const int64_t* strides, int64_t offset, const Visit& visit) {
  if (shape.empty()) return visit(offset);
  for (int64_t i = 0; i < shape[0]; ++i, offset += *strides) {
    shape.size() == 1 ? visit(offset) : for_each_offset(shape.subspan(1), strides + 1, offset, visit);
  }
}

// Writes `part` into a row-major array, from `starts` on.
void paste(Elements& whole, const Dims& shape, const Grid& part, const Dims& starts) {
  const Dims strides = contiguous_strides(shape);
  int64_t first = 0;
  for (size_t i = 0; i < shape.size(); ++i) first += starts[i] * strides[i];
  const Elements elements = elements_of(part, part.shape);
  const int64_t* next = elements.data();
  for_each_offset(part.shape, strides.data(), first, [&](int64_t offset) { whole[offset] = *next++; });
}

Grid window_of(Grid grid, const Dims& starts, const Dims& shape) {
  for (size_t i = 0; i < shape.size(); ++i) grid.data += starts[i] * grid.strides[i];
  grid.shape = shape;
  return grid;
}

// The number as the dtype holds it.
int64_t wrapped(uint64_t number, DType dtype) {
  if (dtype == DType::pred) return number != 0 ? 1 : 0;
  const int64_t unused_bits = 64 - 8 * byte_width(dtype);
  number <<= unused_bits;
  return is_unsigned(dtype) ? static_cast<int64_t>(number >> unused_bits) : static_cast<int64_t>(number) >> unused_bits;
}

using Formula = uint64_t (*)(int64_t, int64_t);

// Null for an op that is not known here. One with a single input ignores the second. Sums and products wrap, and
// division by 0 gives what it does in XLA.
Formula formula_of(const Value& node) {
  using U = uint64_t;
  switch (node.op()) {
    case Op::convert: return [](int64_t a, int64_t) -> U { return a; };
    case Op::neg: return [](int64_t a, int64_t) -> U { return -static_cast<U>(a); };
    case Op::abs: return [](int64_t a, int64_t) -> U { return a < 0 ? -static_cast<U>(a) : a; };
    case Op::bit_not:
      if (node.dtype() == DType::pred) return [](int64_t a, int64_t) -> U { return a ^ 1; };
      return [](int64_t a, int64_t) -> U { return ~a; };
    case Op::add: return [](int64_t a, int64_t b) -> U { return static_cast<U>(a) + b; };
    case Op::sub: return [](int64_t a, int64_t b) -> U { return static_cast<U>(a) - b; };
    case Op::mul: return [](int64_t a, int64_t b) -> U { return static_cast<U>(a) * b; };
    case Op::div: return [](int64_t a, int64_t b) -> U { return b == 0 ? -1 : b == -1 ? -static_cast<U>(a) : a / b; };
    case Op::rem: return [](int64_t a, int64_t b) -> U { return b == 0 ? a : b == -1 ? 0 : a % b; };
    case Op::maximum: return [](int64_t a, int64_t b) -> U { return std::max(a, b); };
    case Op::minimum: return [](int64_t a, int64_t b) -> U { return std::min(a, b); };
    case Op::bit_and: return [](int64_t a, int64_t b) -> U { return a & b; };
    case Op::bit_or: return [](int64_t a, int64_t b) -> U { return a | b; };
    case Op::bit_xor: return [](int64_t a, int64_t b) -> U { return a ^ b; };
    case Op::compare: break;
    default: return nullptr;
  }
  switch (node.as<attributes::Compare>().comparison) {
    case Comparison::eq: return [](int64_t a, int64_t b) -> U { return a == b; };
    case Comparison::ne: return [](int64_t a, int64_t b) -> U { return a != b; };
    case Comparison::lt: return [](int64_t a, int64_t b) -> U { return a < b; };
    case Comparison::le: return [](int64_t a, int64_t b) -> U { return a <= b; };
    case Comparison::gt: return [](int64_t a, int64_t b) -> U { return a > b; };
    case Comparison::ge: return [](int64_t a, int64_t b) -> U { return a >= b; };
  }
  return nullptr;
}

class Evaluator {
 public:
  explicit Evaluator(std::span<const Grid* const> inputs) : inputs_(inputs) {}

  Grid evaluate(const Value& node) {
    if (is_elementwise(node.op())) return dense(elementwise(node), node.shape());
    const Dims& shape = node.shape();
    switch (node.op()) {
      case Op::constant:
      case Op::number: {
        Elements elements;
        for (const auto literal = node.as<attributes::Literal>(); const int64_t bits : literal.bits)
          elements.push_back(wrapped(bits, node.dtype()));
        return dense(std::move(elements), shape);
      }
      case Op::iota: {
        const int64_t axis = node.as<attributes::Axis>().axis;
        Elements counts(shape[axis]);
        for (int64_t i = 0; i < shape[axis]; ++i) counts[i] = wrapped(i, node.dtype());
        return spread(dense(std::move(counts), {shape[axis]}), shape, {axis});
      }
      case Op::reduce: return dense(reduced(node), shape);
      case Op::constraint: return input(0);
      case Op::reshape: return reshaped(input(0), shape);
      case Op::broadcast: return spread(input(0), shape, node.as<attributes::Axes>().axes);
      case Op::transpose: return spread(input(0), shape, inverse_permutation(node.as<attributes::Axes>().axes));
      case Op::reverse: return reversed(input(0), node.as<attributes::Axes>().axes);
      case Op::slice: {
        const auto [starts, stops, strides] = node.as<attributes::Slice>();
        Grid grid = window_of(input(0), starts, shape);
        for (size_t i = 0; i < shape.size(); ++i) grid.strides[i] *= strides[i];
        return grid;
      }
      case Op::dynamic_slice: return window_of(input(0), clamped_starts(node, shape), shape);
      default: return dense(assembled(node), shape);
    }
  }

 private:
  const Grid& input(size_t i) const { return *inputs_[i]; }

  Elements reduced(const Value& node) {
    const auto [combiner, axes] = node.as<attributes::Reduce>();
    const Grid& source = input(0);
    const Dims order = other_axes(std::ssize(source.shape), axes) + axes;
    const Dims shape = pick(source.shape, order);
    const Elements all = elements_of({source.owner, source.data, shape, pick(source.strides, order)}, shape);
    const auto combine = [how = combiner, &node](int64_t a, int64_t b) {
      if (how == Combiner::max || how == Combiner::min) return how == Combiner::max ? std::max(a, b) : std::min(a, b);
      return wrapped(how == Combiner::add ? static_cast<uint64_t>(a) + b : static_cast<uint64_t>(a) * b, node.dtype());
    };
    const int64_t count = std::ssize(all) / node.numel();
    Elements results;
    for (auto first = all.begin(); first != all.end(); first += count)
      results.push_back(std::accumulate(first + 1, first + count, *first, combine));
    return results;
  }

  static Grid spread(Grid grid, const Dims& shape, const Dims& axes) {
    Dims strides = Dims::filled(shape.size(), 0);
    for (size_t i = 0; i < axes.size(); ++i) strides[axes[i]] = grid.shape[i] == 1 ? 0 : grid.strides[i];
    return {std::move(grid.owner), grid.data, shape, strides};
  }

  static Grid reshaped(const Grid& grid, const Dims& shape) {
    if (grid.strides != contiguous_strides(grid.shape)) return dense(elements_of(grid, grid.shape), shape);
    return {grid.owner, grid.data, shape, contiguous_strides(shape)};
  }

  static Grid reversed(Grid grid, const Dims& axes) {
    for (const int64_t axis : axes) {
      grid.data += (grid.shape[axis] - 1) * grid.strides[axis];
      grid.strides[axis] *= -1;
    }
    return grid;
  }

  // They are the node's last inputs.
  Dims clamped_starts(const Value& node, const Dims& window) {
    Dims starts;
    for (size_t axis = 0, first = node.node()->inputs.size() - window.size(); axis < window.size(); ++axis) {
      starts.push_back(std::clamp<int64_t>(*input(first + axis).data, 0, node.input(0).shape()[axis] - window[axis]));
    }
    return starts;
  }

  // A pad, a concatenation or an update.
  Elements assembled(const Value& node) {
    const Dims& shape = node.shape();
    if (node.op() == Op::dynamic_update_slice) {
      Elements whole = elements_of(input(0), shape);
      paste(whole, shape, input(1), clamped_starts(node, node.input(1).shape()));
      return whole;
    }
    if (node.op() == Op::pad) {
      Elements whole(node.numel(), *input(1).data);
      paste(whole, shape, input(0), node.as<attributes::Pad>().before);
      return whole;
    }
    Elements whole(node.numel());
    const int64_t axis = node.as<attributes::Axis>().axis;
    Dims starts = Dims::filled(shape.size(), 0);
    for (size_t i = 0; i < node.node()->inputs.size(); ++i) {
      paste(whole, shape, input(i), starts);
      starts[axis] += node.input(i).shape()[axis];
    }
    return whole;
  }

  Elements elementwise(const Value& node) {
    const auto operand = [&](size_t i) { return elements_of(input(i), node.shape()); };
    Elements result = operand(0);
    const Elements second = node.node()->inputs.size() > 1 ? operand(1) : Elements();
    if (node.op() == Op::select) {
      const Elements third = operand(2);
      for (size_t i = 0; i < result.size(); ++i) result[i] = result[i] != 0 ? second[i] : third[i];
      return result;
    }
    const Formula formula = formula_of(node);
    const DType dtype = node.dtype();
    for (size_t i = 0; i < result.size(); ++i)
      result[i] = wrapped(formula(result[i], second.empty() ? 0 : second[i]), dtype);
    return result;
  }

  std::span<const Grid* const> inputs_;
};

}  // namespace

Grid dense(Elements elements, const Dims& shape) {
  auto owner = std::make_shared<const Elements>(std::move(elements));
  return {owner, owner->data(), shape, contiguous_strides(shape)};
}

bool is_small(const Type& type) {
  return !is_inexact(type.dtype) && type.dtype != DType::u64 && type.numel() > 0 && type.numel() <= kMostElements;
}

Grid grid_of(const Type& type, const char* bytes) {
  const auto& [dtype, shape] = type;
  if (dtype == DType::s64) return {nullptr, reinterpret_cast<const int64_t*>(bytes), shape, contiguous_strides(shape)};
  Elements elements(product(shape));
  const int64_t width = byte_width(dtype);
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, bytes + i * width, width);
    elements[i] = wrapped(bits, dtype);
  }
  return dense(std::move(elements), shape);
}

Elements elements_of(const Grid& grid, const Dims& shape) {
  Dims strides = Dims::filled(shape.size() - grid.shape.size(), 0);
  for (size_t i = 0; i < grid.shape.size(); ++i) strides.push_back(grid.shape[i] == 1 ? 0 : grid.strides[i]);
  Elements elements(product(shape));
  int64_t* next = elements.data();
  for_each_offset(shape, strides.data(), 0, [&](int64_t offset) { *next++ = grid.data[offset]; });
  return elements;
}

bool can_evaluate(const Value& node) {
  if (!is_small(node.type())) return false;
  if (node.op() == Op::pad) {
    const auto [before, after, between] = node.as<attributes::Pad>();
    const auto is_negative = [](int64_t count) { return count < 0; };
    return std::ranges::none_of(before + after, is_negative) && std::ranges::count(between, 0) == node.rank();
  }
  return node.op() == Op::number || node.op() == Op::select || node.op() == Op::reduce || formula_of(node) != nullptr ||
         (moves_data(node.op()) && node.op() != Op::gather && node.op() != Op::bitcast);
}

Grid evaluate(const Value& node, std::span<const Grid* const> inputs) { return Evaluator(inputs).evaluate(node); }

}  // namespace systolic::integers
