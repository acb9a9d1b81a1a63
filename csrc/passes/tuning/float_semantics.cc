#include "passes/tuning/float_semantics.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "ir/attributes.h"
#include "ir/control.h"
#include "ir/elementwise.h"
#include "ir/reduce.h"
#include "ir/replay.h"
#include "passes/tuning/contractions.h"
#include "passes/tuning/rewrite.h"

namespace systolic::tuning {
namespace {

// What XLA may find has made a value, once it has moved reshapes and the like out of the way. A set of these bits.
using Makers = uint16_t;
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
// It may be the same along an axis, and XLA then computes it once for that axis and broadcasts it.
constexpr Makers kRepeated = 256;
// A product that may be contracted into the sum that reads it.
constexpr Makers kContractible = 512;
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

// Whether the op only places or negates its inputs' elements.
bool only_rearranges(Op op) {
  return op == Op::neg || op == Op::broadcast || op == Op::reshape || op == Op::transpose || op == Op::reverse ||
         op == Op::slice || op == Op::pad;
}

bool is_square_or_exponential(Value x) {
  while (x.op() == Op::reshape || x.op() == Op::transpose) x = x.input(0);
  return is_floating(x.dtype()) && (x.op() == Op::exp || (x.op() == Op::mul && x.input(0).node() == x.input(1).node()));
}

class Guard {
 public:
  explicit Guard(Region region) : region_(region) {}

  Value operator()(const Value& node, bool is_contractible) {
    // XLA copies a constant from outside a loop into it.
    if (node.op() == Op::parameter)
      return note(node, region_ != Region::control ? 0 : node.rank() == 0 ? kConstant : kRepeated);
    if (node.op() == Op::result) return note(node, node.input(0).op() == Op::barrier ? 0 : kFunction | kRepeated);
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
    const Makers makers = own_makers(guarded) | (is_constant(guarded) ? kConstant : 0);
    // A repeated product could leave the loop of one of its sum's copies, and stay in that of another.
    if (is_repeated(guarded)) return note(guarded, makers | kRepeated);
    return note(guarded, makers | (is_contractible ? kContractible : 0));
  }

 private:
  Value note(const Value& value, Makers makers) {
    makers_[value.node()->serial] = makers;
    return value;
  }

  Makers makers_of(const Value& value) const {
    const auto found = makers_.find(value.node()->serial);
    return found == makers_.end() ? 0 : found->second;
  }

  // What must not be seen to have made the node's input `i`.
  Makers harmful_makers(const Value& node, size_t i) const {
    const auto exponential_if_both = [&] { return i == 0 ? makers_of(node.input(1)) & kExponential : 0; };
    const auto is_contractible = [&](size_t input) { return (makers_of(node.input(input)) & kContractible) != 0; };
    // Of two products in one sum, XLA could contract either.
    const auto product_term = [&] { return is_contractible(i) && (i == 1 || !is_contractible(1)) ? 0 : kProduct; };
    switch (node.op()) {
      case Op::add: return kConstant | kScatter | product_term();
      case Op::sub: return kConstant | product_term();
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
      case Op::reduce: {
        const bool is_term = i == 0 && node.as<attributes::Reduce>().combiner == Combiner::add;
        return is_term && !is_contractible(0) && !is_square_or_exponential(node.input(0)) ? kProduct : 0;
      }
      case Op::reduce_window:
        return i == 0 && node.as<attributes::ReduceWindow>().combiner == Combiner::add ? kProduct : 0;
      case Op::scatter: return i == 2 ? kProduct : 0;
      case Op::convert: return 0;
      default: return is_elementwise(node.op()) && !passes_values_on(node.op()) && !is_plain(node.op()) ? kFunction : 0;
    }
  }

  Makers inherited_makers(const Value& node) const {
    Makers makers = 0;
    const bool retypes = node.op() == Op::convert || node.op() == Op::bitcast;
    for (Node* input : node.node()->inputs) {
      // A condition or an index only chooses among values.
      const bool chooses = !retypes && !is_inexact(input->type.dtype) && input->type.dtype != node.dtype();
      if (!chooses) makers |= makers_of(Value(input));
    }
    return makers & ~(kConstant | kRepeated | kContractible);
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
      // XLA writes it as 1 / (1 + exp(-x)).
      case Op::logistic: return is_complex(node.dtype()) ? kFunction : kQuotient | kExponential;
      // XLA makes 1 / x of rsqrt(x) * rsqrt(x) if it can tell the sign of x, which it never can of a sum.
      case Op::rsqrt: return node.input(0).op() == Op::add ? kFunction & ~kExponential : kFunction;
      case Op::scatter: return kScatter;
      case Op::convert: return makers_of_conversion(node);
      case Op::dot:
      case Op::convolution: return has_single_terms(node) ? kProduct : 0;
      case Op::reduce: return makers_of_reduction(node);
      case Op::reduce_window: return kProduct | (node.numel() == node.input(0).numel() ? inherited_makers(node) : 0);
      default: return is_elementwise(node.op()) && !is_plain(node.op()) ? kFunction : 0;
    }
  }

  // A sum of repeats becomes a product, their maximum one of them, and a reduction of one element nothing at all.
  Makers makers_of_reduction(const Value& node) const {
    const Combiner combiner = node.as<attributes::Reduce>().combiner;
    const bool has_repeats = (makers_of(node.input(0)) & kRepeated) != 0;
    const bool multiplies = combiner == Combiner::multiply || (combiner == Combiner::add && has_repeats);
    const bool may_vanish = has_repeats || node.numel() == node.input(0).numel();
    return (multiplies ? kProduct : 0) | (may_vanish ? inherited_makers(node) : 0);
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

  bool is_repeated(const Value& node) const {
    const auto repeats = [&](Node* input) { return (makers_of(Value(input)) & kRepeated) != 0; };
    const auto is_spread = [&](Node* input) { return repeats(input) || input->type.numel() < node.numel(); };
    const auto& inputs = node.node()->inputs;
    switch (node.op()) {
      case Op::constant:
      case Op::iota:
      case Op::broadcast:
      case Op::pad:
      case Op::concatenate:
      case Op::gather: return node.rank() > 0;
      case Op::dot:
      case Op::convolution: return has_single_terms(node);
      case Op::select:
        if ((makers_of(node.input(0)) & kConstant) != 0) return is_spread(inputs[1]) || is_spread(inputs[2]);
        [[fallthrough]];
      default:
        return is_elementwise(node.op()) ? std::ranges::all_of(inputs, is_spread)
                                         : std::ranges::any_of(inputs, repeats);
    }
  }

  // The zero goes as close to the maker as it can. One subtraction then serves all the views of a product, and a
  // broadcast needs it only once.
  Value hidden(const Value& x, int depth = 0) {
    constexpr int kDeepest = 8;
    const bool is_number = x.op() == Op::constant && x.rank() == 0;
    Value& known =
        is_number ? hidden_numbers_[{x.dtype(), x.as<attributes::Literal>().bits[0]}] : hidden_[x.node()->serial];
    if (known.defined()) return known;
    // A narrow number is a converted float32.
    const bool is_narrowed_number =
        x.op() == Op::convert && x.input(0).op() == Op::constant && x.input(0).dtype() == DType::f32;
    if (depth == kDeepest || !(only_rearranges(x.op()) || is_narrowed_number))
      return known = note(x - unknown_zero(x.dtype()), makers_of(x) & kRepeated);
    Values inputs;
    for (Node* input : x.node()->inputs) inputs.push_back(hidden(Value(input), depth + 1));
    return known = note(with_inputs(x, inputs), makers_of(x) & kRepeated);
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
  // By dtype and bits.
  std::map<std::pair<DType, int64_t>, Value> hidden_numbers_;
  std::map<DType, Value> zeros_;
};

std::shared_ptr<const Program> guarded(const Program& program, Region region) {
  const std::vector<bool> is_contractible = find_contractions(program);
  ReplayHooks hooks;
  hooks.on_function = [](Op op, const std::shared_ptr<const Program>& function) {
    return op == Op::while_loop || op == Op::branch ? guarded(*function, Region::control) : function;
  };
  Guard guard(region);
  const auto guard_at = [&](int64_t position, const Value& node) { return guard(node, is_contractible[position]); };
  return rebuilt(program, hooks, guard_at);
}

}  // namespace

std::shared_ptr<const Program> with_exact_floats(const Program& program) { return guarded(program, Region::main); }

}  // namespace systolic::tuning
