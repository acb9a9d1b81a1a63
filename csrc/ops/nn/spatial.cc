#include "ops/nn/spatial.h"

namespace systolic::ops {

Dims per_axis(const Dims& given, int64_t count, std::string_view name) {
  if (given.size() == 1) return Dims::filled(count, given[0]);
  check(std::ssize(given) == count, "expected ", name, " to be a single integer value or a list of ", count,
        " values, but got ", given);
  return given;
}

void check_image(const Type& x, int64_t spatial) {
  check((x.rank() == spatial + 1 || x.rank() == spatial + 2) && product(x.shape.last(spatial + 1)) > 0, "Expected ",
        spatial + 1, "D or ", spatial + 2,
        "D (batch mode) tensor with possibly 0 batch size and other non-zero dimensions for input, but got: ", x.shape);
}

void check_gradient(const Value& grad, const Type& expected) {
  check(grad.type() == expected, "expected a gradient of ", expected, " but got ", grad);
}

Value flatten_last(const Value& x, int64_t count) {
  return reshape(x, x.shape().first(x.rank() - count) + Dims{product(x.shape().last(count))});
}

Value align_at(const Value& x, int64_t axis, int64_t rank) {
  return reshape(x, x.shape() + Dims::filled(rank - axis - x.rank(), 1));
}

}  // namespace systolic::ops
