// Ops whose index names whole slices along one dimension, or elements of the flattened tensor.
#include "ops/index/scatter_reduce.h"
#include "ops/pointwise/pointwise.h"
#include "ops/reduce/reduction.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

// The index as a checked vector.
Value slices_of(const Value& x, int64_t dim, const Value& index, Negatives negatives = Negatives::refuse) {
  check_index(index.rank() <= 1, "Index is supposed to be a vector, but has sizes ", index.shape());
  check(index.dtype() == DType::s64 || index.dtype() == DType::s32, "Expected dtype int32 or int64 for index, got ",
        index.dtype());
  return checked_indices(flatten(index), length_along(x, dim), negatives);
}

Value index_select(const Value& x, int64_t dim, const Value& index) {
  check(x.rank() > 0 || index.numel() == 1, "Index to scalar can have only 1 value, got ", index.numel(), " value(s)");
  check(length_along(x, dim) > 0 || index.numel() == 0, "self indexing axis dim should be positive");
  const Value indices = slices_of(x, dim, index);
  return x.rank() == 0 ? x : take(x, indices, dim);
}
const Lowering index_select_op{"index_select", index_select};

// The sizes of `count` slices of x along `dim`.
Dims sizes_of_slices(const Value& x, int64_t dim, int64_t count) {
  return at_least_1d(x).shape().with(wrap_axis(dim, x.rank()), count);
}

Value write_slices(Combiner combiner, const Value& x, int64_t dim, const Value& indices, const Value& source) {
  const Value slices = reshape(source, sizes_of_slices(x, dim, indices.numel()));
  // A bfloat16 count would stop at 256.
  if (combiner == Combiner::add && indices.numel() > 1 && x.dtype() != compute_type(x.dtype())) {
    return write_slices(combiner, widen(x), dim, indices, widen(source)).to(x.dtype());
  }
  // One position, as in a KV cache, is a plain copy into the buffer.
  const Value written = combiner == Combiner::replace && indices.numel() == 1
                            ? dynamic_update_axis(at_least_1d(x), slices, dim, reshape(indices, {}))
                            : put(combiner, at_least_1d(x), indices, slices, dim);
  return reshape(written, x.shape());
}

Value index_copy(const Value& x, int64_t dim, const Value& index, const Value& source) {
  return write_slices(Combiner::replace, x, dim, slices_of(x, dim, index), source);
}
const Lowering index_copy_op{"index_copy", index_copy};

Value index_add(const Value& x, int64_t dim, const Value& index, const Value& source, const Number& alpha) {
  return write_slices(Combiner::add, x, dim, slices_of(x, dim, index), alpha.equals(1) ? source : source * alpha);
}
const Lowering index_add_op{"index_add", index_add};

Value index_reduce(const Value& x, int64_t dim, const Value& index, const Value& source, std::string_view reduction,
                   bool include_self) {
  const Value indices = slices_of(x, dim, index);
  return reduce_into(x, source, reduction, include_self,
                     [&](Combiner combiner, const Value& base, const Value& updates) {
                       return write_slices(combiner, base, dim, indices, updates);
                     });
}
const Lowering index_reduce_op{"index_reduce", index_reduce};

Value index_fill(const Value& x, int64_t dim, const Value& index, const Operand& fill) {
  check_index(index.dtype() == DType::s64, "Expected dtype int64 for index, got ", index.dtype());
  check(index.rank() <= 1, "Index has to be a vector/scalar");
  check(fill.shape().empty(), "only supports a 0-dimensional value tensor, but got tensor with ", fill.shape().size(),
        " dimension(s).");
  check(is_complex(x.dtype()) || !is_complex(result_type(x, fill)),
        "Converting complex Scalar to non-complex type is not supported");
  const Value slices = broadcast_to(stored_as(fill, x.dtype()), sizes_of_slices(x, dim, index.numel()));
  return write_slices(Combiner::replace, x, dim, slices_of(x, dim, index, Negatives::wrap), slices);
}
const Lowering index_fill_op{"index_fill_.int_Scalar index_fill_.int_Tensor",
                             [](const Target& x, int64_t dim, const Value& index, const Operand& fill) {
                               x.assign_changes(index_fill(x.value(), dim, index, fill));
                             }};

Value elements_of(const Value& x, const Value& index) {
  check(index.dtype() == DType::s64, "Expected a long tensor for index, but got ", index.dtype());
  check_index(x.numel() > 0 || index.numel() == 0, "tried to take from or put into an empty tensor");
  return checked_indices(index, x.numel(), Negatives::wrap);
}

const Lowering take_op{"take",
                       [](const Value& x, const Value& index) { return take(flatten(x), elements_of(x, index), 0); }};

Value put_elements(const Value& x, const Value& index, const Value& source, bool accumulate) {
  check(x.dtype() == source.dtype(),
        "self and source expected to have the same dtype, but got self.dtype = ", x.dtype(),
        " and source.dtype = ", source.dtype());
  check_index(source.numel() == index.numel(),
              "Expected source and index to have the same number of elements, but got source.numel() = ",
              source.numel(), ", index.numel() = ", index.numel());
  const Combiner combiner = accumulate ? Combiner::add : Combiner::replace;
  return reshape(write_slices(combiner, flatten(x), 0, flatten(elements_of(x, index)), source), x.shape());
}
const Lowering put_op{"put_", put_elements};

}  // namespace
}  // namespace systolic::ops
