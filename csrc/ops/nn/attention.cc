// softmax(q k^T * scale + bias) v, and its gradients.
//
// The scores are worked on in tiles. A short sequence is one tile and needs no loop. A long one keeps a running maximum
// and sum for each query (Milakov and Gimelshein, "Online normalizer calculation for softmax"), and the backward pass
// computes each tile again, so memory is linear in the length.
//
// Queries are held as [batch, key heads, group, length, width] and keys as [batch, key heads, length, width], so
// grouped heads copy nothing.
#include <cmath>

#include "ops/nn/spatial.h"

namespace systolic::ops {
namespace {

// The most scores for one head that are computed at once.
constexpr int64_t kTileScores = int64_t{1} << 20;
constexpr int64_t kTileQueries = 1024;

// One of the equal blocks that cover a sequence. The last may be moved back to fit, and then overlaps the one before.
class Block {
 public:
  Block(int64_t length, int64_t size, const Value& index)
      : length_(length), size_(size), index_(index), start_(minimum(index * size, length - size)) {}

  const Value& index() const { return index_; }
  Value end() const { return start_ + size_; }
  Value positions() const { return size_ == length_ ? iota(size_) : iota(size_) + start_; }
  bool may_overlap() const { return length_ % size_ != 0; }
  // False where the block before has been.
  Value is_new() const { return positions() >= index_ * size_; }

  // An axis of size 1 is broadcast, and so stays whole.
  Value of(const Value& x, int64_t axis) const {
    return x.size(axis) == 1 ? x : dynamic_slice_axis(x, axis, start_, size_);
  }
  Value add_to(const Value& total, int64_t axis, const Value& part) const {
    return dynamic_update_axis(total, of(total, axis) + part, axis, start_);
  }

 private:
  int64_t length_;
  int64_t size_;
  Value index_;
  Value start_;
};

using BlockBody = std::function<Values(const Block&, const Values&)>;

// Runs `body` on each block of a sequence, or only on those that begin before `end`.
Values for_blocks(int64_t length, int64_t size, const Value& end, const Values& state, const BlockBody& body) {
  const Value first = constant(0, DType::s32);
  if (size == length) return body(Block(length, size, first), state);
  const Value stop = end.defined() ? minimum(end, length) : constant(length, DType::s32);
  Values counted = state;
  counted.push_back(first);
  counted = while_loop(
      counted, [&](const Values& now) { return now.back() * size < stop; },
      [&](const Values& now) {
        Values next = body(Block(length, size, now.back()), Values(now.begin(), now.end() - 1));
        next.push_back(now.back() + 1);
        return next;
      });
  counted.pop_back();
  return counted;
}

// Batched over the batch and the key heads, with narrow floats summed in float32.
Value contract(const Value& a, const Dims& a_axes, const Value& b, const Dims& b_axes) {
  return dot(a.to(b.dtype()), b, {a_axes, b_axes, {0, 1}, {0, 1}}, matmul_precision(), compute_type(b.dtype()));
}

// A row that is masked out whole has the maximum -inf and the sum 0. These keep its weights 0 instead of NaN.
Value finite_peak(const Value& peak) { return where(eq(peak, lowest(peak.dtype())), 0, peak); }
Value nonzero_total(const Value& total) { return where(eq(total, 0), 1, total); }

// Part of a softmax: weights = exp(scores - peak), with the sum `total`.
struct Exponentials {
  Exponentials(const Value& scores, const Value& earlier_peak) : peak(amax(scores, {-1}, keep_dims)) {
    if (earlier_peak.defined()) peak = maximum(peak, earlier_peak);
    weights = exp(scores - finite_peak(peak));
    total = sum(weights, {-1}, keep_dims);
  }

  Value peak;
  Value weights;
  Value total;
};

struct Dropout {
  double probability;
  // For random_bits(). Undefined if nothing is dropped.
  Value state;
};

class Attention {
 public:
  Attention(const Value& query, const Value& key, const Value& value, const std::optional<Value>& bias, bool causal,
            std::optional<double> scale, Dropout dropout)
      : causal_(causal), dropout_(std::move(dropout)) {
    check_operands(query, key, value);
    const auto batched = [](const Value& x) { return x.rank() == 3 ? unsqueeze(x, 0) : x; };
    key_ = batched(key);
    value_ = batched(value);
    rows_ = {key_.size(0), key_.size(1), query.size(-3) / key_.size(1), query.size(-2)};
    query_ = grouped(query);
    if (bias) bias_ = grouped_bias(*bias, with_last(batched(query).shape(), {key_.size(2)}));
    wide_ = compute_type(query.dtype());
    scale_ = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
    query_block_ = rows_[3] * key_.size(2) <= kTileScores ? rows_[3] : std::min(rows_[3], kTileQueries);
    key_block_ = std::min(key_.size(2), kTileScores / query_block_);
  }

  // The result, and the logarithm of each row's sum of exponentials.
  Values forward() const {
    const Values empty{zeros({value_.dtype(), rows_ + Dims{value_.size(3)}}), zeros({wide_, rows_ + Dims{1}})};
    return for_blocks(rows_[3], query_block_, {}, empty, [&](const Block& queries, const Values& done) {
      const Values sums = weighted_sums(queries);
      const Value total = nonzero_total(sums[1]);
      return Values{queries.add_to(done[0], 3, (sums[2] / total).to(value_.dtype())),
                    queries.add_to(done[1], 3, finite_peak(sums[0]) + log(total))};
    });
  }

  // The gradients of the query, the key and the value.
  Values backward(const Value& output_grad, const Value& output, const Value& log_totals) const {
    const Value grad = grouped(output_grad);
    const Value log_total = reshape(log_totals, rows_ + Dims{1});
    // The sum over keys of weight * d(weight), which softmax's gradient needs, without a pass over the keys.
    const Value drift = sum(widen(grad) * widen(grouped(output)), {-1}, keep_dims);
    const Values empty{zeros({wide_, query_.shape()}), zeros({wide_, key_.shape()}), zeros({wide_, value_.shape()})};
    return for_blocks(rows_[3], query_block_, {}, empty, [&](const Block& queries, const Values& outer) {
      const Value g = queries.of(grad, 3);
      return for_keys(queries, outer, [&](const Block& keys, const Values& sums) {
        const Value weights = probabilities(scores(queries, keys), queries.of(log_total, 3));
        const Value of_weights = drop(contract(g, {4}, keys.of(value_, 2), {3}), queries, keys);
        const Value of_scores = weights * (of_weights - queries.of(drift, 3)) * scale_;
        return Values{queries.add_to(sums[0], 3, contract(of_scores, {4}, keys.of(key_, 2), {2})),
                      keys.add_to(sums[1], 2, contract(of_scores, {2, 3}, queries.of(query_, 3), {2, 3})),
                      keys.add_to(sums[2], 2, contract(drop(weights, queries, keys), {2, 3}, g, {2, 3}))};
      });
    });
  }

 private:
  static void check_operands(const Value& query, const Value& key, const Value& value) {
    check_dtype(is_floating(query.dtype()), query.dtype());
    const int64_t rank = query.rank();
    const bool fits = (rank == 3 || rank == 4) && key.rank() == rank && value.rank() == rank && query.numel() > 0 &&
                      key.numel() > 0 && key.shape().first(rank - 1) == value.shape().first(rank - 1) &&
                      query.shape().first(rank - 3) == key.shape().first(rank - 3) &&
                      query.size(-3) % key.size(-3) == 0 && query.size(-1) == key.size(-1);
    check(fits && key.dtype() == query.dtype() && value.dtype() == query.dtype(), "the query ", query, ", key ", key,
          " and value ", value, " do not fit together; each is [batch, heads, length, width]");
  }

  Value grouped(const Value& x) const { return reshape(x, rows_ + Dims{x.size(-1)}); }

  Value grouped_bias(const Value& bias, const Dims& scores) const {
    check(bias.rank() <= 4 && broadcast_shapes(scores, bias.shape()) == scores, "the mask's sizes ", bias.shape(),
          " do not broadcast to the scores' ", scores);
    const Dims sizes = Dims::filled(4 - bias.rank(), 1) + bias.shape();
    return reshape(bias, sizes.first(1) + (sizes[1] == 1 ? Dims{1, 1} : Dims{rows_[1], rows_[2]}) + sizes.last(2));
  }

  bool sees_all_keys() const { return key_block_ == key_.size(2); }

  // A causal mask hides whole tiles, and those are skipped.
  Values for_keys(const Block& queries, const Values& state, const BlockBody& body) const {
    return for_blocks(key_.size(2), key_block_, causal_ ? queries.end() : Value(), state, body);
  }

  Value scores(const Block& queries, const Block& keys) const {
    Value s = contract(queries.of(query_, 3), {4}, keys.of(key_, 2), {3}) * scale_;
    if (bias_.defined()) s = s + keys.of(queries.of(bias_, 3), 4).to(wide_);
    const auto keep = [&](const Value& visible) { s = where(visible, s, lowest(wide_)); };
    if (causal_) keep(keys.positions() <= unsqueeze(queries.positions(), 1));
    if (queries.may_overlap()) keep(unsqueeze(queries.is_new(), 1));
    if (keys.may_overlap()) keep(keys.is_new());
    return s;
  }

  // Each tile has its own stretch of the random stream, so the backward pass draws the same numbers.
  Value drop(const Value& weights, const Block& queries, const Block& keys) const {
    if (!dropout_.state.defined()) return weights;
    if (dropout_.probability == 1) return zeros_like(weights);
    const Value tile = queries.index() * ceil_div(key_.size(2), key_block_) + keys.index();
    const Value state = dropout_.state + pad_axis(unsqueeze(tile.to(DType::u64) * weights.numel(), 0), 0, 0, 1, 1);
    const Value bits = random_bits(state, {DType::u32, weights.shape()});
    const Number threshold = static_cast<int64_t>(std::ldexp(dropout_.probability, 32));
    return where(bits >= threshold, weights * Number(1 / (1 - dropout_.probability)), 0);
  }

  // For each query: the largest score, the sum of exp(score - largest), and the values summed with those weights.
  Values weighted_sums(const Block& queries) const {
    const Dims rows = rows_.with(3, query_block_);
    const Values empty{full(rows + Dims{1}, lowest(wide_), wide_), zeros({wide_, rows + Dims{1}}),
                       zeros({wide_, rows + Dims{value_.size(3)}})};
    return for_keys(queries, empty, [&](const Block& keys, const Values& sums) {
      const Exponentials tile(scores(queries, keys), sees_all_keys() ? Value() : sums[0]);
      const Value mixed = contract(drop(tile.weights, queries, keys), {4}, keys.of(value_, 2), {2});
      if (sees_all_keys()) return Values{tile.peak, tile.total, mixed};
      const Value decay = exp(sums[0] - finite_peak(tile.peak));
      return Values{tile.peak, sums[1] * decay + tile.total, sums[2] * decay + mixed};
    });
  }

  Value probabilities(const Value& scores, const Value& log_total) const {
    if (!sees_all_keys()) return exp(scores - log_total);
    // Spelled as in the forward pass, so that XLA computes it once.
    const Exponentials tile(scores, {});
    return tile.weights * (1 / nonzero_total(tile.total));
  }

  Value query_;
  Value key_;
  Value value_;
  Value bias_;
  bool causal_;
  Dropout dropout_;
  // The sizes of `query_` without its width.
  Dims rows_;
  DType wide_;
  double scale_;
  int64_t query_block_;
  int64_t key_block_;
};

// The results are laid out like the inputs, which is what torch.compile's fake tensors assume.
auto attention(const InMemoryOrder& ordered_query, const Value& key, const Value& value,
               const std::optional<Value>& bias, double dropout_p, bool causal, Ignored, std::optional<double> scale,
               DefaultRandom random) {
  check(0 <= dropout_p && dropout_p <= 1, "dropout probability has to be between 0 and 1, but got ", dropout_p);
  const Value& query = ordered_query.value;
  const Value state = dropout_p > 0 ? random.next_state() : Value();
  const auto saved_word = [&](int64_t i) {
    return state.defined() ? slice_at(state, 0, i).to(DType::s64) : constant(0, DType::s64);
  };
  const Values results = Attention(query, key, value, bias, causal, scale, {dropout_p, state}).forward();
  const Value output = reshape(results[0], with_last(query.shape(), {value.size(-1)}));
  const Value log_totals = reshape(results[1], {results[1].size(0), query.size(-3), query.size(-2)});
  const Value none;
  return std::tuple{ordered_query.holding(output), log_totals,    none,          none, Number(query.size(-2)),
                    Number(key.size(-2)),          saved_word(0), saved_word(2), none};
}
const Lowering attention_op{"_scaled_dot_product_fused_attention_overrideable", attention};

auto attention_backward(const Value& grad, const InMemoryOrder& query, const InMemoryOrder& key,
                        const InMemoryOrder& value, const std::optional<Value>& bias, const Dims& wanted,
                        const Value& output, const Value& log_totals, Ignored, Ignored, Ignored, Ignored,
                        double dropout_p, bool causal, const Value& seed, const Value& offset,
                        std::optional<double> scale) {
  check_implemented(!bias || wanted[3] == 0,
                    "the mask has no gradient here; call torch.nn.functional.scaled_dot_product_attention");
  const Value state = dropout_p > 0 ? stack({seed, zeros_like(seed), offset}, 0).to(DType::u64) : Value();
  const Values grads = Attention(query.value, key.value, value.value, bias, causal, scale, {dropout_p, state})
                           .backward(grad, output, log_totals);
  const auto like = [](const InMemoryOrder& x, const Value& g) {
    return x.holding(reshape(g, x.value.shape()).to(x.value.dtype()));
  };
  return std::tuple{like(query, grads[0]), like(key, grads[1]), like(value, grads[2]), Value()};
}
const Lowering attention_backward_op{"_scaled_dot_product_fused_attention_overrideable_backward", attention_backward};

}  // namespace
}  // namespace systolic::ops
