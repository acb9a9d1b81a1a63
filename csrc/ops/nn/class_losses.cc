// Losses whose targets are class numbers. A target picks its score by a comparison and a sum, which fuses with the
// softmax before it, where a gather or a scatter would not.
#include "ops/nn/loss_reduction.h"
#include "ops/nn/spatial.h"

namespace systolic::ops {
namespace {

using MaybeValue = std::optional<Value>;

void check_targets(const Value& target, int64_t low, int64_t classes, ErrorKind kind) {
  check(target.dtype() == DType::s64 || target.dtype() == DType::u8,
        "expected target dtype to be Long or Byte, but got ", target.dtype());
  check_later(target, {.low = low,
                       .high = classes - 1,
                       .kind = kind,
                       .before = "Target ",
                       .after = text(" is out of bounds. There are ", classes, " classes"),
                       .names_value = true});
}

// Which class each sample has and how much the sample weighs.
struct Labels {
  Labels(const Type& scores, const Value& target, const MaybeValue& class_weights, std::optional<int64_t> ignored,
         ErrorKind out_of_bounds)
      : axis(scores.rank() == 1 ? 0 : 1) {
    check_dtype(is_floating(scores.dtype), scores.dtype);
    const int64_t classes = scores.shape[axis];
    const Value label = reshape(target, scores.shape.with(axis, 1));
    const Value counts = ignored ? ne(label.to(DType::s64), *ignored) : full(label.shape(), true, DType::pred);
    check_targets(where(counts, label, 0), 0, classes, out_of_bounds);
    is_label = eq(iota(scores.shape, axis), where(counts, label.to(DType::s32), -1));
    weight = counts.to(compute_type(scores.dtype));
    if (!class_weights) return;
    check(class_weights->numel() == classes, "weight tensor should be defined either for all ", classes,
          " classes or no classes but got weight tensor of shape: ", class_weights->shape());
    check(class_weights->dtype() == scores.dtype, "expected a weight of ", scores.dtype, " but got ", *class_weights);
    weight = pick(align_at(flatten(widen(*class_weights)), axis, scores.rank()));
  }

  // Keeps the class axis, as `weight` does. An ignored sample gives 0.
  Value pick(const Value& per_class) const { return sum(where(is_label, per_class, 0), {axis}, keep_dims); }

  int64_t axis;
  Value is_label;
  Value weight;
};

std::pair<Value, Value> nll_loss(const Value& x, const Value& target, const MaybeValue& weight, int64_t reduction,
                                 int64_t ignore_index) {
  const Labels labels(x.type(), target, weight, ignore_index, ErrorKind::index);
  const Value picked = labels.pick(-widen(x));
  const Value losses = squeeze(weight ? picked * labels.weight : picked, labels.axis);
  if (loss_reduction(reduction) == LossReduction::none && x.rank() > 1) {
    return {losses.to(x.dtype()), constant(0, x.dtype())};
  }
  const Value total = sum(losses, all_axes(losses));
  const Value total_weight = sum(labels.weight, all_axes(labels.weight));
  return {(loss_reduction(reduction) == LossReduction::mean ? total / total_weight : total).to(x.dtype()),
          total_weight.to(x.dtype())};
}
const Lowering nll_loss_op{"nll_loss_forward", nll_loss};

Value nll_loss_backward(const Value& grad, const Type& x, const Value& target, const MaybeValue& weight,
                        int64_t reduction, int64_t ignore_index, const Value& total_weight) {
  const Labels labels(x, target, weight, ignore_index, ErrorKind::index);
  Value g = -widen(grad);
  if (loss_reduction(reduction) == LossReduction::none) g = reshape(g, labels.weight.shape());
  if (loss_reduction(reduction) == LossReduction::mean) g = g / widen(total_weight);
  return where(labels.is_label, weight ? g * labels.weight : g, 0).to(x.dtype);
}
const Lowering nll_loss_backward_op{"nll_loss_backward nll_loss2d_backward", nll_loss_backward};

std::pair<Value, Value> nll_loss2d(const Value& x, const Value& target, const MaybeValue& weight, int64_t reduction,
                                   int64_t ignore_index) {
  check(x.rank() == 4, "only batches of spatial inputs supported (4D tensors), but got input of size: ", x.shape());
  check(target.shape() == x.shape().without(1), "size mismatch (got input: ", x.shape(), " , target: ", target.shape(),
        ")");
  return nll_loss(x, target, weight, reduction, ignore_index);
}
const Lowering nll_loss2d_op{"nll_loss2d_forward", nll_loss2d};

// The margin losses take one sample or a batch, and work on [samples, classes].
Value as_samples(const Value& x) {
  check_dtype(is_floating(x.dtype()), x.dtype());
  const int64_t classes = x.rank() == 0 ? 1 : x.size(-1);
  check(x.rank() <= 2 && classes > 0,
        "Expected non-empty vector or matrix with optional 0-dim batch size, but got: ", x.shape());
  return widen(reshape(x, {x.numel() / classes, classes}));
}

// The gradient of each sample's sum over the classes.
Value gradient_of_sums(const Value& grad, int64_t reduction, const Value& samples) {
  return reshape(gradient_of_each(grad, reduction, samples.size(0)), {grad.numel(), 1}) / samples.size(1);
}

// By how much each wrong class comes within the margin of the right one.
struct Shortfalls {
  Shortfalls(const Value& x, const Value& target, const Number& p, const Number& margin, const MaybeValue& weight)
      : labels(checked_labels(x, target, weight)), squared(p.equals(2)) {
    check(p.equals(1) || squared, "only p == 1 and p == 2 supported, but p is ", p);
    const Value scores = as_samples(x);
    amounts = where(labels.is_label, 0, maximum(margin - labels.pick(scores) + scores, 0));
  }

  static Labels checked_labels(const Value& x, const Value& target, const MaybeValue& weight) {
    const Dims shape = as_samples(x).shape();
    check(target.rank() <= 1 && target.numel() == shape[0], "inconsistent target size, expected ", shape[0],
          " but got ", target.shape());
    check(!weight || (weight->rank() <= 1 && weight->numel() == shape[1]), "inconsistent weight size, expected ",
          shape[1], " but got ", weight ? weight->shape() : Dims{});
    return {{x.dtype(), shape}, target, weight, std::nullopt, ErrorKind::runtime};
  }

  Labels labels;
  bool squared;
  Value amounts;
};

Value multi_margin_loss(const Value& x, const Value& target, Number p, Number margin, const MaybeValue& weight,
                        int64_t reduction) {
  const Shortfalls s(x, target, p, margin, weight);
  const Value losses = sum((s.squared ? square(s.amounts) : s.amounts) * s.labels.weight, {1}) / s.amounts.size(1);
  return reduce_losses(reshape(losses, target.shape()), reduction).to(x.dtype());
}
const Lowering multi_margin_loss_op{"multi_margin_loss", multi_margin_loss};

Value multi_margin_loss_backward(const Value& grad, const Value& x, const Value& target, Number p, Number margin,
                                 const MaybeValue& weight, int64_t reduction) {
  const Shortfalls s(x, target, p, margin, weight);
  const Value slopes = (s.squared ? 2 * s.amounts : sign(s.amounts)) * s.labels.weight;
  const Value of_sums = where(s.labels.is_label, -sum(slopes, {1}, keep_dims), slopes);
  return reshape(of_sums * gradient_of_sums(grad, reduction, slopes), x.shape()).to(x.dtype());
}
const Lowering multi_margin_loss_backward_op{"multi_margin_loss_backward", multi_margin_loss_backward};

// Every pair of a right class and a wrong one, as [samples, right, wrong].
struct Pairs {
  Pairs(const Value& x, const Value& target) : scores(as_samples(x)) {
    check(x.rank() == 2 ? target.shape() == x.shape() : target.rank() <= 1 && target.numel() == x.numel(),
          "inconsistent target size: ", target.shape(), " for input of size: ", x.shape());
    const int64_t classes = scores.size(1);
    check_targets(target, -1, classes, ErrorKind::runtime);
    const Value listed = reshape(target, scores.shape()).to(DType::s32);
    // A sample's list of right classes ends at its first -1.
    const Value is_listed = iota(classes) < amin(where(listed < 0, iota(classes), classes), {1}, keep_dims);
    const Value times_listed = put_along_axis(Combiner::add, zeros_like(scores), maximum(listed, 0), is_listed, 1);
    is_right = times_listed > 0;
    amounts = 1 - unsqueeze(scores, 2) + unsqueeze(scores, 1);
    counts = where((amounts > 0) & ~unsqueeze(is_right, 1), unsqueeze(times_listed, 2), 0);
  }

  Value scores;
  Value is_right;
  Value amounts;
  // How often each amount enters the loss.
  Value counts;
};

std::pair<Value, Value> multilabel_margin_loss(const Value& x, const Value& target, int64_t reduction) {
  const Pairs pairs(x, target);
  const Value losses = sum(where(pairs.counts > 0, pairs.amounts * pairs.counts, 0), {1, 2}) / pairs.scores.size(1);
  return {reduce_losses(x.rank() == 2 ? losses : reshape(losses, {}), reduction).to(x.dtype()),
          reshape(pairs.is_right, target.shape()).to(x.dtype())};
}
const Lowering multilabel_margin_loss_op{"multilabel_margin_loss_forward", multilabel_margin_loss};

Value multilabel_margin_loss_backward(const Value& grad, const Value& x, const Value& target, int64_t reduction) {
  const Pairs pairs(x, target);
  const Value of_sums = sum(pairs.counts, {1}) - sum(pairs.counts, {2});
  return reshape(of_sums * gradient_of_sums(grad, reduction, of_sums), x.shape()).to(x.dtype());
}
const Lowering multilabel_margin_loss_backward_op{"multilabel_margin_loss_backward", multilabel_margin_loss_backward};

}  // namespace
}  // namespace systolic::ops
