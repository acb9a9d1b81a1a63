// A TPU emulates 64-bit integers, and between the devices of a mesh it is known to combine them only by adding. XLA
// may partition any reduction or scatter into such a collective. So a 64-bit maximum or minimum is taken in two 32-bit
// steps: of the high words, and then of the low words of the elements that have the winning high word.
#include "ir/gather.h"
#include "passes/tuning/rules.h"

namespace systolic::tuning {
namespace {

constexpr int kWordBits = 32;

bool is_wide_extreme(const Value& node, Combiner combiner) {
  return is_integer(node.dtype()) && byte_width(node.dtype()) == 8 &&
         (combiner == Combiner::max || combiner == Combiner::min);
}

// It has the sign, and the low word has none.
Value high_word(const Value& x) {
  return shift_right_logical(x, kWordBits).to(is_unsigned(x.dtype()) ? DType::u32 : DType::s32);
}

Value low_word_if_winning(Combiner combiner, const Value& x, const Value& winning_high_word) {
  return where(eq(high_word(x), winning_high_word), x.to(DType::u32), identity_of(combiner, DType::u32));
}

Value from_words(const Value& high, const Value& low, DType dtype) {
  return shift_left(high.to(dtype), kWordBits) | low.to(dtype);
}

Value reduced_by_words(const Value& node) {
  const auto [combiner, axes] = node.as<attributes::Reduce>();
  if (!is_wide_extreme(node, combiner)) return node;
  const Value x = node.input(0);
  const Value high = reduce(combiner, high_word(x), axes);
  const Value spread = broadcast_in_dim(high, x.shape(), other_axes(x.rank(), axes));
  return from_words(high, reduce(combiner, low_word_if_winning(combiner, x, spread), axes), node.dtype());
}

Value scattered_by_words(const Value& node) {
  const auto [axes, combiner, is_unique] = node.as<attributes::Scatter>();
  if (!is_wide_extreme(node, combiner)) return node;
  const Value x = node.input(0);
  const Value indices = node.input(1);
  const Value updates = node.input(2);
  const Value high = scatter(combiner, high_word(x), indices, high_word(updates), axes, is_unique);
  Dims slice_sizes = Dims::filled(x.rank(), 1);
  const Dims sliced = other_axes(x.rank(), axes.collapsed_axes + axes.operand_batch_axes);
  for (size_t i = 0; i < sliced.size(); ++i) slice_sizes[sliced[i]] = updates.size(axes.window_axes[i]);
  // The gather clamps an index that is out of range, but the scatter then drops that update anyway.
  const Value lows = low_word_if_winning(combiner, updates, gather(high, indices, axes, slice_sizes));
  const Value low = scatter(combiner, low_word_if_winning(combiner, x, high), indices, lows, axes, is_unique);
  return from_words(high, low, node.dtype());
}

}  // namespace

Value wide_extreme_by_words(const Value& node) {
  if (node.op() == Op::reduce) return reduced_by_words(node);
  return node.op() == Op::scatter ? scattered_by_words(node) : node;
}

}  // namespace systolic::tuning
