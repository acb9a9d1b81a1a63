#include "ir/kernels.h"

#include <array>

#include "ir/attributes.h"
#include "ir/structure.h"

namespace systolic {
namespace {

void check_same_dtype(const Value& a, const Value& b) {
  check(a.dtype() == b.dtype(), "expected both tensors to have the same dtype but got ", a.dtype(), " and ", b.dtype(),
        "; convert one of them with .to()");
}

void check_square(const Value& a) {
  check(a.rank() >= 2 && a.size(-1) == a.size(-2), "expected a batch of square matrices but got ", a);
  check_implemented(is_inexact(a.dtype()), "not implemented for ", a.dtype(), "; convert the input with .to()");
}

}  // namespace

Value dot(const Value& a, const Value& b, const DotAxes& axes, Precision precision, std::optional<DType> result) {
  const auto is_float8 = [](const Value& x) { return is_floating(x.dtype()) && byte_width(x.dtype()) == 1; };
  if (!is_float8(a) || !is_float8(b)) check_same_dtype(a, b);
  const Dims batch = pick(a.shape(), axes.a_batch);
  check(batch == pick(b.shape(), axes.b_batch) &&
            pick(a.shape(), axes.a_contracting) == pick(b.shape(), axes.b_contracting),
        "the sizes ", a.shape(), " and ", b.shape(), " cannot be multiplied");
  Type type{result.value_or(a.dtype()), batch +
                                            pick(a.shape(), other_axes(a.rank(), axes.a_batch + axes.a_contracting)) +
                                            pick(b.shape(), other_axes(b.rank(), axes.b_batch + axes.b_contracting))};
  if (a.numel() == 0) return zeros(type);
  return make_node(Op::dot, std::move(type), std::array{a, b}, pack(attributes::Dot{axes, precision}));
}

Value convolution(const Value& x, const Value& kernel, const Convolution& how, Precision precision,
                  std::optional<DType> result) {
  check_same_dtype(x, kernel);
  check(x.rank() >= 2 && kernel.rank() == x.rank(), "cannot convolve ", x, " with ", kernel);
  const auto or_usual = [&](const Dims& axes) { return axes.empty() ? range(x.rank()) : axes; };
  const ConvolutionAxes axes{or_usual(how.axes.input), or_usual(how.axes.kernel), or_usual(how.axes.output)};
  const Dims image = pick(x.shape(), axes.input);
  const Dims filter = pick(kernel.shape(), axes.kernel);
  check(how.feature_groups > 0 && how.batch_groups > 0 && image[1] == filter[1] * how.feature_groups &&
            filter[0] % (how.feature_groups * how.batch_groups) == 0 && image[0] % how.batch_groups == 0,
        "cannot convolve ", x, " with ", kernel, " in ", how.feature_groups * how.batch_groups, " groups");
  Window window = how.window;
  window.sizes = filter.from(2);
  window = window.complete();
  const Dims sizes = Dims{image[0] / how.batch_groups, filter[0]} + window.positions(image.from(2));
  Type type{result.value_or(x.dtype()), pick(sizes, inverse_permutation(axes.output))};
  if (x.numel() == 0) return zeros(type);
  return make_node(Op::convolution, std::move(type), std::array{x, kernel},
                   pack(attributes::Convolve{{window, axes, how.feature_groups, how.batch_groups}, precision}));
}

Value fft(const Value& x, FftKind kind, const Dims& lengths) {
  const int64_t count = std::ssize(lengths);
  check(1 <= count && count <= 3 && count <= x.rank(), "XLA transforms 1 to 3 dimensions of ", x, ", not ", count);
  const Dims halved = lengths.with(count - 1, lengths.back() / 2 + 1);
  const DType complex = complex_type(x.dtype());
  const Dims batch = x.shape().first(x.rank() - count);
  const Type spectrum{complex, batch + (kind <= FftKind::inverse ? lengths : halved)};
  const Type signal{kind <= FftKind::inverse ? complex : real_type(complex), batch + lengths};
  const bool forward = kind == FftKind::forward || kind == FftKind::real_forward;
  check(x.type() == (forward ? signal : spectrum), "expected ", forward ? signal : spectrum, " but got ", x);
  return make_node(Op::fft, forward ? spectrum : signal, x, pack(attributes::Fft{kind, lengths}));
}

Value cholesky(const Value& a, bool lower) {
  check_square(a);
  return make_node(Op::cholesky, a.type(), a, pack(attributes::Cholesky{lower}));
}

Value triangular_solve(const Value& a, const Value& b, const TriangularSystem& system) {
  check_square(a);
  check_same_dtype(a, b);
  check(a.rank() == b.rank() && a.shape().first(a.rank() - 2) == b.shape().first(b.rank() - 2) &&
            a.size(-1) == b.size(system.left ? -2 : -1),
        "the matrices ", a, " do not suit the right-hand sides ", b);
  return make_node(Op::triangular_solve, b.type(), std::array{a, b}, pack(system));
}

Value random_bits(const Value& state, const Type& type) {
  check(state.type() == Type{DType::u64, {3}} && is_unsigned(type.dtype), "cannot draw ", type, " from ", state);
  return make_nodes(Op::random_bits, {state.type(), type}, {&state, 1})[1];
}

}  // namespace systolic
