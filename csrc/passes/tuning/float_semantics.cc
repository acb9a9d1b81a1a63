#include "passes/tuning/float_semantics.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "ir/attributes.h"
#include "ir/control.h"
#include "ir/elementwise.h"
#include "ir/reduce.h"
#include "passes/tuning/rewrite.h"

namespace systolic::tuning {
namespace {

// What XLA may find has made a value, once it has moved reshapes and the like out of the way. A set of these bits.
using Makers = uint8_t;
constexpr Makers kConstant = 1;
constexpr Makers kProduct = 2;
constexpr Makers kQuotient = 4;
constexpr Makers kExponential = 8;
// Square roots too.
constexpr Makers kPower = 16;
constexpr Makers kMask = 32;
// It came from a narrower float, so converting it back is no rounding.
constexpr Makers kWidened = 64;
constexpr Makers kScatter = 128;
// A function that XLA builds from others may end in any of them.
constexpr Makers kFunction = kProduct | kQuotient | kExponential | kPower;

// Whether XLA may replace the op by one of its operands, or move that operand's last op past it.
bool passes_values_on(Op op) {
  switch (op) {
    case Op::neg:
    case Op::abs:
    case Op::maximum:
    case Op::minimum:
    case Op::select:
    case Op::real:
    case Op::imag:
    case Op::complex:
    case Op::bitcast:
    case Op::constraint:
    case Op::broadcast:
    case Op::reshape:
    case Op::transpose:
    case Op::reverse:
    case Op::slice:
    case Op::dynamic_slice:
    case Op::dynamic_update_slice:
    case Op::pad:
    case Op::concatenate:
    case Op::gather: return true;
    default: return false;
  }
}

// Whether the op is one instruction, which no rewrite looks through.
bool is_plain(Op op) {
  return op == Op::floor || op == Op::ceil || op == Op::round_even || op == Op::sign || op == Op::rem ||
         op == Op::is_finite;
}

// Whether XLA computes the op with atan2, which MLIR folds to NaN for two constant zeros. Its constants are not only
// those of `is_constant`, but also what follows from integers, such as m ^ m.
// https://github.com/openxla/xla/issues/44705
bool takes_an_angle(const Value& node) {
  const Op op = node.op();
  return op == Op::atan2 || (is_complex(node.dtype()) && (op == Op::log || op == Op::log1p || op == Op::pow));
}

// A product that sums nothing becomes a plain multiplication.
bool has_single_terms(const Value& product) {
  if (product.op() == Op::convolution) return product.input(1).shape().contains(product.input(1).numel());
  return systolic::product(pick(product.input(0).shape(), product.as<attributes::Dot>().axes.a_contracting)) == 1;
}

class Guard {
 public:
  explicit Guard(Region region) : region_(region) {}

  Value operator()(const Value& node) {
    if (node.op() == Op::result) return note(node, node.input(0).op() == Op::barrier ? 0 : kFunction);
    Values inputs;
    bool is_changed = false;
    for (size_t i = 0; i < node.node()->inputs.size(); ++i) {
      const Value input = node.input(i);
      const bool hides = (i == 0 && takes_an_angle(node)) ||
                         (is_inexact(input.dtype()) && (makers_of(input) & harmful_makers(node, i)) != 0);
      inputs.push_back(hides ? hidden(input) : input);
      is_changed |= hides;
    }
    const Value guarded = is_changed ? with_inputs(node, inputs) : node;
    return note(guarded, own_makers(guarded) | (is_constant(guarded) ? kConstant : 0));
  }

 private:
  Value note(const Value& value, Makers makers) {
    makers_[value.node()->serial] = makers;
    return value;
  }

  Makers makers_of(const Value& value) const {
    // XLA copies a constant from outside a loop into it.
    if (value.op() == Op::parameter) return region_ == Region::control && value.rank() == 0 ? kConstant : 0;
    const auto found = makers_.find(value.node()->serial);
    return found == makers_.end() ? 0 : found->second;
  }

  // What must not be seen to have made the node's input `i`.
  Makers harmful_makers(const Value& node, size_t i) const {
    const auto exponential_if_both = [&] { return i == 0 ? makers_of(node.input(1)) & kExponential : 0; };
    switch (node.op()) {
      case Op::add: return kConstant | kProduct | kScatter;
      case Op::sub: return kConstant | kProduct;
      case Op::mul: return kConstant | kMask | exponential_if_both();
      case Op::div: return i == 0 ? kQuotient | kMask : kConstant | kQuotient | kExponential | kPower;
      // max(f(a), f(b)) becomes f(max(a, b)), although an approximation of f is not quite monotonic.
      case Op::maximum:
      case Op::minimum: return exponential_if_both();
      case Op::compare: {
        const auto comparison = node.as<attributes::Compare>().comparison;
        return comparison == Comparison::ge || comparison == Comparison::le ? kConstant : 0;
      }
      case Op::exp:
      case Op::sqrt: return kProduct;
      case Op::reduce: return i == 0 && node.as<attributes::Reduce>().combiner == Combiner::add ? kProduct : 0;
      case Op::reduce_window:
        return i == 0 && node.as<attributes::ReduceWindow>().combiner == Combiner::add ? kProduct : 0;
      case Op::scatter: return i == 2 ? kProduct : 0;
      case Op::convert: return 0;
      default: return is_elementwise(node.op()) && !passes_values_on(node.op()) && !is_plain(node.op()) ? kFunction : 0;
    }
  }

  Makers inherited_makers(const Value& node) const {
    Makers makers = 0;
    for (Node* input : node.node()->inputs) makers |= makers_of(Value(input));
    return makers & ~kConstant;
  }

  Makers own_makers(const Value& node) const {
    if (passes_values_on(node.op())) return inherited_makers(node);
    switch (node.op()) {
      case Op::add:
      case Op::sub:
      case Op::compare: return 0;
      case Op::mul: return kProduct;
      case Op::div: return kQuotient;
      case Op::exp: return kExponential | kProduct;
      case Op::sqrt: return kPower;
      case Op::scatter: return kScatter;
      case Op::convert: return makers_of_conversion(node);
      case Op::dot:
      case Op::convolution: return has_single_terms(node) ? kProduct : 0;
      // A sum of repeats becomes a product, and a reduction of one element nothing at all.
      case Op::reduce:
      case Op::reduce_window: return kProduct | (node.numel() == node.input(0).numel() ? inherited_makers(node) : 0);
      default: return is_elementwise(node.op()) && !is_plain(node.op()) ? kFunction : 0;
    }
  }

  Makers makers_of_conversion(const Value& node) const {
    const DType from = node.input(0).dtype();
    if (from == DType::pred) return kMask;
    const Makers makers = inherited_makers(node);
    if (byte_width(node.dtype()) > byte_width(from)) return makers | kWidened;
    if ((makers & kWidened) != 0) return makers;
    // Where the processor has float16 arithmetic, LLVM narrows a product and a sum to it, and then contracts them.
    return node.dtype() == DType::f16 ? makers & kProduct : 0;
  }

  // Whether XLA can fold it.
  bool is_constant(const Value& node) const {
    const auto folds = [&](Node* input) { return (makers_of(Value(input)) & kConstant) != 0; };
    const auto& inputs = node.node()->inputs;
    if (node.op() == Op::select && folds(inputs[0])) return folds(inputs[1]) || folds(inputs[2]);
    return node.op() != Op::iota && std::ranges::all_of(inputs, folds);
  }

  Value hidden(const Value& x) {
    Value& difference = hidden_[x.node()->serial];
    if (!difference.defined()) difference = x - unknown_zero(x.dtype());
    return difference;
  }

  Value unknown_zero(DType dtype) {
    Value& zero = zeros_[dtype];
    if (zero.defined()) return zero;
    if (is_complex(dtype)) return zero = complex(unknown_zero(real_type(dtype)), unknown_zero(real_type(dtype)));
    if (dtype == DType::f32) return zero = barrier({constant(0, dtype)})[0];
    return zero = unknown_zero(DType::f32).to(dtype);
  }

  Region region_;
  // Both by serial.
  std::unordered_map<uint64_t, Makers> makers_;
  std::unordered_map<uint64_t, Value> hidden_;
  std::map<DType, Value> zeros_;
};

}  // namespace

std::shared_ptr<const Program> with_exact_floats(const Program& program) {
  return rewrite(program, [](Region region) -> Rule {
    if (region == Region::scalar) return std::identity{};
    return Guard(region);
  });
}

}  // namespace systolic::tuning
