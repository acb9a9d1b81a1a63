#include "ops/nn/maxima.h"

namespace systolic::ops {

Value plane_positions(const Type& x, int64_t spatial) {
  const Dims plane = x.shape.last(spatial);
  return broadcast_to(reshape(iota(product(plane)), plane), x.shape);
}

Value scatter_to_positions(Combiner combiner, const Type& result, const Value& positions, const Value& values,
                           int64_t spatial) {
  check(positions.dtype() == DType::s64, "elements in indices should be type int64 but got: ", positions.dtype());
  check(positions.shape() == values.shape(), "Expected shape of indices to be: ", values.shape(),
        " but got: ", positions.shape());
  const Value planes = flatten_last(zeros({compute_type(result.dtype), result.shape}), spatial);
  check_later(positions, {.low = 0,
                          .high = planes.size(-1) - 1,
                          .kind = ErrorKind::runtime,
                          .before = "Found an invalid max index: ",
                          .after = text(" (output volumes are of size ", result.shape.last(spatial), ")"),
                          .names_value = true});
  const Value filled = put_along_axis(combiner, planes, flatten_last(positions.to(DType::s32), spatial),
                                      flatten_last(values, spatial), -1);
  return reshape(filled, result.shape).to(result.dtype);
}

}  // namespace systolic::ops
