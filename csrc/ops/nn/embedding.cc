#include "ops/nn/embedding.h"

#include "base/features.h"
#include "ops/reduce/reduction.h"
#include "ops/reduce/vector_norm.h"
#include "ops/support/lowering.h"

namespace systolic::ops {

constexpr int64_t kLeastRowsPerIndex = 4;

Value checked_rows(const Value& indices, int64_t rows) {
  check(indices.dtype() == DType::s64 || indices.dtype() == DType::s32,
        "Expected tensor for argument 'indices' to have one of the following scalar types: Long, Int; but got ",
        indices.dtype(), " instead");
  return checked_indices(indices, rows);
}

Value table_gradient(const Value& grads, const Value& indices, int64_t rows, int64_t padding_idx, bool by_frequency,
                     DType dtype) {
  // A scatter drops what falls outside the table.
  const Value targets = padding_idx < 0 ? indices : where(eq(indices, padding_idx), rows, indices);
  const auto totals = [&](const Value& places, int64_t count) {
    const auto summed = [&](const Value& terms) {
      return put(Combiner::add, zeros({terms.dtype(), {count, terms.size(-1)}}), places, terms, 0);
    };
    const Value total = summed(widen(grads));
    return (by_frequency ? total / maximum(summed(full(indices.shape() + Dims{1}, 1, DType::s32)), 1) : total)
        .to(dtype);
  };
  const int64_t count = indices.numel();
  if (!is_narrow_float(dtype) || count == 0 || kLeastRowsPerIndex * count > rows ||
      !recording_features().has(Feature::embedding_bits)) {
    return totals(targets, rows);
  }
  // A float32 table would be most of the bytes moved. So each row is summed where its index first occurs.
  const Value order = iota(count).to(targets.dtype());
  const Value named = flatten(targets);
  const Value firsts = take(put(Combiner::min, full({rows + 1}, count, order.dtype()), named, order, 0), named, 0);
  // As bits, or the CPU plugin would widen the table to scatter into it.
  const Value bits = bitcast(totals(reshape(firsts, indices.shape()), count), unsigned_type(byte_width(dtype)));
  const Value table = zeros({bits.dtype(), {rows, grads.size(-1)}});
  return bitcast(put(Combiner::replace, table, where(eq(firsts, order), named, rows), bits, 0), dtype);
}

namespace {

Value embedding(const Value& weight, const Value& indices) {
  check(weight.rank() == 2, "'weight' must be 2-D, but has sizes ", weight.shape());
  return take(weight, checked_rows(indices, weight.size(0)), 0);
}
const Lowering embedding_op{"embedding", embedding};

// The forward op has checked the indices, and one mistake should raise once.
Value embedding_backward(const Value& grad, const Value& indices, int64_t rows, int64_t padding_idx,
                         bool by_frequency) {
  check(is_integer(indices.dtype()), "indices must be integers but are ", indices.dtype());
  const Value grads = reshape(grad, indices.shape() + Dims{grad.size(-1)});
  return table_gradient(grads, indices.to(counting_type(rows)), rows, padding_idx, by_frequency, grad.dtype());
}
const Lowering embedding_backward_op{"embedding_dense_backward", embedding_backward};

// A row that is named twice is written twice with the same values.
Value embedding_renorm(const Value& weight, const Value& indices, double max_norm, double p) {
  check(weight.rank() == 2, "Expected a 2-dimensional weight, but got sizes ", weight.shape());
  const Value rows = flatten(checked_rows(where(indices < 0, indices + weight.size(0), indices), weight.size(0)));
  return put(Combiner::replace, weight, rows, renormalized(take(weight, rows, 0), p, 0, max_norm), 0);
}
const Lowering embedding_renorm_op{"embedding_renorm_", embedding_renorm};

}  // namespace
}  // namespace systolic::ops
