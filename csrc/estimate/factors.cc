#include "estimate/factors.h"

#include "ir/attributes.h"

namespace systolic::estimate {
namespace {

// It starts with a factor for each dimension of the first result, and none for the operands.
class Rule {
 public:
  Rule(const Dataflow& flow, size_t position) : flow_(flow), step_(flow.steps[position]) {
    for (size_t i = position + 1; has_many_results(step_.op) && i < flow.steps.size() && flow.steps[i].op == Op::result;
         ++i)
      result_shapes_.push_back(flow.steps[i].type.shape);
    if (!has_many_results(step_.op)) result_shapes_ = {step_.type.shape};
    for (const Dims& shape : result_shapes_) factors_.results.push_back(range(std::ssize(shape)));
    for (size_t k = 0; k < step_.operands.size(); ++k)
      factors_.operands.push_back(Dims::filled(sizes(k).size(), kNoFactor));
    next_factor_ = result_shapes_.empty() ? 0 : std::ssize(result_shapes_[0]);
  }

  Factors find() && {
    const Value& node = step_.node;
    switch (step_.op) {
      case Op::broadcast: link(0, range(rank(0)), node.as<attributes::Axes>().axes, /*only_equal=*/true); break;
      case Op::transpose: link(0, node.as<attributes::Axes>().axes, range(rank(0))); break;
      case Op::reshape: reshape(); break;
      case Op::reduce: reduce(node.as<attributes::Reduce>().axes); break;
      case Op::reduce_many: reduce(node.as<attributes::Axes>().axes); break;
      case Op::dot: dot(node.as<attributes::Dot>().axes); break;
      case Op::convolution: convolution(node.as<attributes::Convolve>().how.axes); break;
      case Op::gather: gather(node.as<attributes::Gather>().axes); break;
      case Op::scatter: scatter(node.as<attributes::Scatter>().axes); break;
      case Op::barrier: separate(); break;
      case Op::random_bits:
      case Op::custom_call: break;
      default: aligned();
    }
    return std::move(factors_);
  }

 private:
  const Dims& sizes(size_t operand) const { return flow_.steps[step_.operands[operand]].type.shape; }
  int64_t rank(size_t operand) const { return std::ssize(sizes(operand)); }

  void link(size_t operand, const Dims& axes, const Dims& factors, bool only_equal = false) {
    for (size_t i = 0; i < axes.size(); ++i) {
      if (!only_equal || sizes(operand)[axes[i]] == result_shapes_[0][factors[i]])
        factors_.operands[operand][axes[i]] = factors[i];
    }
  }

  Dims new_factors(size_t count) {
    const int64_t first = std::exchange(next_factor_, next_factor_ + static_cast<int64_t>(count));
    return range(first, next_factor_);
  }

  // From the last dimension on, as NumPy broadcasts. Those whose size the op changes are left out.
  void aligned() {
    const auto result_rank = std::ssize(result_shapes_[0]);
    for (size_t k = 0; k < step_.operands.size(); ++k) {
      if (rank(k) <= result_rank)
        link(k, range(rank(k)), range(result_rank - rank(k), result_rank), /*only_equal=*/true);
    }
  }

  void separate() {
    for (size_t k = 0; k < step_.operands.size(); ++k)
      factors_.operands[k] = factors_.results[k] = new_factors(rank(k));
  }

  // Two dimensions share their major part where as many elements come before each.
  void reshape() {
    const Dims& to = result_shapes_[0];
    int64_t before = 1;
    for (int64_t axis = 0; axis < rank(0); before *= sizes(0)[axis++]) {
      for (int64_t other = 0, others_before = 1; other < std::ssize(to); others_before *= to[other++]) {
        if (others_before == before && sizes(0)[axis] > 1 && to[other] > 1) link(0, {axis}, {other});
      }
    }
  }

  void reduce(const Dims& axes) {
    const Dims summed = new_factors(axes.size());
    for (size_t k = 0; k < result_shapes_.size(); ++k) {
      link(k, other_axes(rank(k), axes), factors_.results[0]);
      link(k, axes, summed);
    }
  }

  void dot(const DotAxes& axes) {
    const Dims batch = range(std::ssize(axes.a_batch));
    const Dims rows = other_axes(rank(0), axes.a_batch + axes.a_contracting);
    const Dims columns = other_axes(rank(1), axes.b_batch + axes.b_contracting);
    const Dims summed = new_factors(axes.a_contracting.size());
    link(0, axes.a_batch + rows + axes.a_contracting, range(std::ssize(batch + rows)) + summed);
    link(1, axes.b_batch + columns + axes.b_contracting, batch + factors_.results[0].last(columns.size()) + summed);
  }

  void convolution(const ConvolutionAxes& axes) {
    link(0, {axes.input[0]}, {axes.output[0]}, /*only_equal=*/true);
    link(1, {axes.kernel[0]}, {axes.output[1]});
    if (sizes(0)[axes.input[1]] != sizes(1)[axes.kernel[1]]) return;
    const Dims summed = new_factors(1);
    link(0, {axes.input[1]}, summed);
    link(1, {axes.kernel[1]}, summed);
  }

  // Of the array that is indexed.
  Dims sliced_axes(const IndexAxes& axes) const {
    return other_axes(rank(0), axes.collapsed_axes + axes.operand_batch_axes);
  }

  void gather(const IndexAxes& axes) {
    const Dims batch = other_axes(std::ssize(result_shapes_[0]), axes.window_axes);
    link(0, sliced_axes(axes), axes.window_axes, /*only_equal=*/true);
    link(1, range(std::ssize(batch)), batch);
    link(0, axes.operand_batch_axes, pick(batch, axes.index_batch_axes));
    // Each device gives the rows that it has, and zeros for the others.
    link(0, axes.collapsed_axes, new_factors(axes.collapsed_axes.size()));
  }

  void scatter(const IndexAxes& axes) {
    const Dims batch = other_axes(rank(2), axes.window_axes);
    Dims factors = new_factors(batch.size());
    for (size_t i = 0; i < axes.index_batch_axes.size(); ++i)
      factors[axes.index_batch_axes[i]] = axes.operand_batch_axes[i];
    link(0, range(rank(0)), range(rank(0)));
    link(1, range(std::ssize(batch)), factors);
    link(2, batch, factors);
    link(2, axes.window_axes, sliced_axes(axes), /*only_equal=*/true);
  }

  const Dataflow& flow_;
  const Step& step_;
  std::vector<Dims> result_shapes_;
  Factors factors_;
  int64_t next_factor_;
};

}  // namespace

Factors factors_of(const Dataflow& flow, size_t position) { return Rule(flow, position).find(); }

}  // namespace systolic::estimate
