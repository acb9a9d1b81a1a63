// Reductions over consecutive runs of one dimension.
#include <cmath>

#include "ops/index/scatter_reduce.h"
#include "ops/reduce/reduction.h"
#include "ops/reduce/scan.h"
#include "ops/reduce/search.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// The runs of `data` along the last axis that the lengths or offsets have. Those have data's sizes on the axes before.
class Segments {
 public:
  Segments(const Type& data, const std::optional<Value>& lengths, const std::optional<Value>& offsets, int64_t dim)
      : axis_(wrap_axis(dim, data.rank())) {
    check(lengths || offsets, "Either lengths or offsets must be defined.");
    const Value& given = offsets ? *offsets : *lengths;
    check_dtype(is_floating(data.dtype), data.dtype);
    check_dtype(given.dtype() == DType::s64 || given.dtype() == DType::s32, given.dtype());
    check(data.rank() > 0 && given.rank() == axis_ + 1 && given.shape().first(axis_) == data.shape.first(axis_),
          "Expected axis to be the last dimension of the lengths or offsets, and their other sizes to be the data's, "
          "but got axis ",
          axis_, " with sizes ", given.shape(), " for ", data);
    const DType index_type = counting_type(data.shape[axis_]);
    const Value bounds = offsets ? given.to(index_type)
                                 : pad_axis(cumulative(Combiner::add, given.to(index_type), axis_), 0, axis_, 1, 0);
    const int64_t count = bounds.size(axis_) - 1;
    const Value sizes = slice_axis(bounds, axis_, 1, count + 1) - slice_axis(bounds, axis_, 0, count);
    shape_ = data.shape.with(axis_, count);
    lengths_ = for_every_column(sizes);
    owners_ = insertion_points(bounds, iota(data.shape.first(axis_ + 1), axis_, index_type), Side::right) - 1;
  }

  const Value& lengths() const { return lengths_; }
  // Which elements lie in some segment.
  Value covered() const { return for_every_column((owners_ >= 0) & (owners_ < shape_[axis_])); }

  Value reduce(Combiner combiner, const Value& x, const std::optional<Number>& initial = {}) const {
    const Value start = initial ? input(*initial, x.dtype()) : identity_of(combiner, x.dtype());
    return scatter(combiner, broadcast_to(start, shape_), unsqueeze(owners_, -1), x, axes());
  }
  Value count(const Value& mask) const { return reduce(Combiner::add, mask.to(DType::s32)); }

  // Gives each element its segment's value.
  Value spread(const Value& x) const {
    return gather(x, unsqueeze(owners_, -1), axes(), Dims::filled(axis_ + 1, 1) + shape_.from(axis_ + 1));
  }

 private:
  IndexAxes axes() const {
    return {range(axis_ + 1, std::ssize(shape_)), {axis_}, {axis_}, range(axis_), range(axis_)};
  }
  Value for_every_column(const Value& x) const {
    return reshape(x, x.shape() + Dims::filled(shape_.size() - axis_ - 1, 1));
  }

  int64_t axis_;
  Dims shape_;
  Value lengths_;
  // Each element's segment; out of range for one that has none.
  Value owners_;
};

Value segment_reduce(const Value& data, std::string_view reduction, const std::optional<Value>& lengths,
                     const std::optional<Value>& indices, const std::optional<Value>& offsets, int64_t dim, bool unsafe,
                     const std::optional<Number>& initial) {
  check(!indices, "indices based reduction is not supported yet.");
  const Segments segments(data.type(), lengths, offsets, dim);
  require(segments.lengths() >= 0, ErrorKind::runtime, "lengths contains negative value!");
  if (!offsets && !unsafe) {
    require(eq(sum(*lengths, {-1}), data.size(dim)), ErrorKind::runtime,
            text("Expected all rows of lengths along axis to sum to ", data.size(dim), " when !unsafe."));
  }
  const Value total = segments.reduce(combiner_named(reduction), widen(data), initial);
  if (reduction != "mean") return total.to(data.dtype());
  return (total / (initial ? maximum(segments.lengths(), 1) : segments.lengths())).to(data.dtype());
}
const Lowering segment_reduce_op{"segment_reduce", segment_reduce};

// For each element, the product of the others in its segment. Zeros and NaNs cannot be divided out, so are counted.
Value product_of_others(const Segments& segments, const Value& x, const std::optional<Number>& initial) {
  const auto others_have = [&](const Value& mask) {
    return segments.spread(segments.count(mask)) > mask.to(DType::s32);
  };
  const Value divisor = where(eq(x, 0) | is_nan(x), 1, x);
  const Value others = segments.spread(segments.reduce(Combiner::multiply, divisor, initial)) / divisor;
  return where(others_have(is_nan(x)), NAN, where(others_have(eq(x, 0)), 0, others));
}

Value segment_reduce_backward(const Value& grad, const Value& output, const Value& data, std::string_view reduction,
                              const std::optional<Value>& lengths, const std::optional<Value>& offsets, int64_t dim,
                              const std::optional<Number>& initial) {
  const Segments segments(data.type(), lengths, offsets, dim);
  const Combiner combiner = combiner_named(reduction);
  Value result = segments.spread(reduction == "mean" ? widen(grad) / segments.lengths() : widen(grad));
  if (combiner == Combiner::multiply) {
    result = result * product_of_others(segments, widen(data), initial);
  } else if (combiner != Combiner::add) {
    const Value chosen = is_nan(data) | eq(data, segments.spread(output));
    // The CPU shares a gradient among ties only where it is positive.
    result = where(chosen, where(result > 0, result / segments.spread(segments.count(chosen)), result), 0);
  }
  return where(segments.covered(), result, 0).to(grad.dtype());
}
const Lowering segment_reduce_backward_op{"_segment_reduce_backward", segment_reduce_backward};

}  // namespace
}  // namespace systolic::ops
