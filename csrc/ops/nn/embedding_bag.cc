// Sums, means and maxima of groups of rows of a table.
#include "ops/index/mask.h"
#include "ops/nn/embedding.h"
#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// ATen's numbering.
enum Pooling : uint8_t { kSum, kMean, kMax };

using Scales = std::optional<Value>;

// The bag of each of `count` indices.
Value bags_of(const Value& offsets, int64_t count) {
  return owners(slice_axis(offsets, 0, std::min<int64_t>(offsets.numel(), 1), offsets.numel()).to(counting_type(count)),
                count);
}

void check_bags(const Value& weight, const Value& indices, const Value& offsets, int64_t mode, const Scales& scales) {
  check(weight.rank() == 2 && is_floating(weight.dtype()), "weight must be a matrix of floats but is ", weight);
  check(indices.rank() == 1 || indices.rank() == 2, "input has to be a 1D or 2D Tensor, but got ", indices);
  check(offsets.rank() == 1 && is_integer(offsets.dtype()), "offsets has to be a 1D Tensor of integers, but got ",
        offsets);
  check(kSum <= mode && mode <= kMax, "mode must be 0 (sum), 1 (mean) or 2 (max) but is ", mode);
  if (scales) {
    check(mode == kSum, "per_sample_weights only supported with mode='sum'");
    const Type expected{weight.dtype(), {indices.numel()}};
    check(scales->type() == expected, "per_sample_weights must be ", expected, " but is ", *scales);
  }
  require((offsets >= pad_axis(offsets, 0, 0, 1, -1)) & (offsets <= indices.numel()) &
              ((iota(offsets.numel()) > 0) | eq(offsets, 0)),
          ErrorKind::runtime, text("offsets must rise from 0 to at most the input's length, ", indices.numel()));
}

// Each bag's largest values, and the rows that they first occur in. An empty bag has zeros for both.
std::pair<Value, Value> bag_maxima(const Value& rows, const Value& indices, const Value& bags, const Value& sizes) {
  const auto by_bag = [&](Combiner combiner, const Value& x) {
    return put(combiner, full({sizes.numel(), x.size(1)}, identity_of(combiner, x.dtype()), x.dtype()), bags, x, 0);
  };
  const Value maxima = by_bag(Combiner::max, rows);
  const Value wins = eq(rows, take(maxima, bags, 0)) | is_nan(rows);
  const Value first = by_bag(Combiner::min, where(wins, iota(rows.shape(), 0, bags.dtype()), indices.numel()));
  const Value filled = unsqueeze(sizes > 0, 1);
  return {where(filled, maxima, 0), where(filled, take(indices, first, 0), 0)};
}

// Gives the result, each index's bag, the bags' sizes, and for maxima the rows that they came from.
std::array<Value, 4> embedding_bag(const Value& weight, const Value& given_indices, const Value& offsets,
                                   Ignored /*scale_grad_by_freq*/, int64_t mode, Ignored /*sparse*/,
                                   const Scales& scales, bool include_last_offset, int64_t padding_idx) {
  check_bags(weight, given_indices, offsets, mode, scales);
  const int64_t count = offsets.numel() - (include_last_offset ? 1 : 0);
  check(count >= 0, "include_last_offset: number of offset should be at least 1");
  const Value indices = checked_rows(flatten(given_indices), weight.size(0));
  const Value all_bags = bags_of(offsets, indices.numel());
  // Padding goes to a bag beyond the last, which a scatter drops.
  const Value bags = padding_idx < 0 ? all_bags : where(eq(indices, padding_idx), count, all_bags);
  const Value sizes = put(Combiner::add, zeros({bags.dtype(), {count}}), bags, full_like(bags, 1), 0);
  const Value rows = widen(take(weight, indices, 0));
  Value result;
  Value sources = sizes;
  if (mode == kMax) {
    std::tie(result, sources) = bag_maxima(rows, indices, bags, sizes);
  } else {
    const Value terms = scales ? rows * unsqueeze(*scales, 1) : rows;
    result = put(Combiner::add, zeros({rows.dtype(), {count, rows.size(1)}}), bags, terms, 0);
    if (mode == kMean) result = result / unsqueeze(maximum(sizes, 1), 1);
  }
  const DType index_type = promote_types(given_indices.dtype(), offsets.dtype());
  return {result.to(weight.dtype()), all_bags.to(index_type), sizes.to(index_type), sources.to(index_type)};
}
const Lowering embedding_bag_op{"_embedding_bag _embedding_bag_forward_only", embedding_bag};

// The row of `grad` for each index: its bag's, or zeros if it is in none.
Value gradient_by_index(const Value& grad, const Value& bags) {
  const Value narrow = bags.to(counting_type(grad.size(0)));
  return where(unsqueeze(narrow < grad.size(0), 1), take(widen(grad), narrow, 0), 0);
}

Value dense_backward(const Value& grad, const Value& indices, const Value& bags, const Value& sizes,
                     const Value& sources, int64_t rows, bool by_frequency, int64_t mode, const Scales& scales,
                     int64_t padding_idx) {
  const DType index_type = counting_type(rows);
  const Value per_bag = mode == kSum ? Value() : unsqueeze(sizes.to(DType::s32), 1);
  if (mode == kMax) {
    const Value table = zeros({compute_type(grad.dtype()), {rows, grad.size(1)}});
    return put_along_axis(Combiner::add, table, where(per_bag > 0, sources.to(index_type), rows), grad, 0)
        .to(grad.dtype());
  }
  Value grads = gradient_by_index(mode == kMean ? widen(grad) / maximum(per_bag, 1) : grad, bags);
  if (scales) grads = grads * unsqueeze(*scales, 1);
  return table_gradient(grads, flatten(indices).to(index_type), rows, padding_idx, by_frequency, grad.dtype());
}
const Lowering dense_backward_op{"_embedding_bag_dense_backward", dense_backward};

Value backward(const Value& grad, const Value& indices, const Value& offsets, Ignored /*offset2bag*/,
               const Value& sizes, const Value& sources, int64_t rows, bool by_frequency, int64_t mode, bool sparse,
               const Scales& scales, int64_t padding_idx) {
  check_implemented(!sparse, "the device has no sparse tensors; pass sparse=False to get a dense gradient");
  return dense_backward(grad, indices, bags_of(offsets, indices.numel()), sizes, sources, rows, by_frequency, mode,
                        scales, padding_idx);
}
const Lowering backward_op{"_embedding_bag_backward", backward};

Value scales_backward(const Value& grad, const Value& weight, const Value& given_indices, const Value& offsets,
                      Ignored /*offset2bag*/, int64_t mode, int64_t padding_idx) {
  check(mode == kSum, "per_sample_weights only supported for mode='sum'");
  const Value indices = flatten(given_indices).to(counting_type(weight.size(0)));
  const Value products = gradient_by_index(grad, bags_of(offsets, indices.numel())) * take(weight, indices, 0);
  return where(eq(indices, padding_idx), 0, sum(products, {1})).to(grad.dtype());
}
const Lowering scales_backward_op{"_embedding_bag_per_sample_weights_backward", scales_backward};

}  // namespace
}  // namespace systolic::ops
