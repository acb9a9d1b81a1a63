// The unique family. Each op reads one number, how many distinct elements there are.
#include "ops/index/mask.h"
#include "ops/reduce/reduction.h"
#include "ops/reduce/scan.h"
#include "ops/reduce/sort.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

enum class Duplicates : uint8_t { anywhere, consecutive };

// The values, the place among them of each input element, and how often each occurs.
using Unique = std::array<Value, 3>;

Value no_indices() { return zeros({DType::s64, {0}}); }

// Stable sorts by each column from the last to the first leave the rows in lexicographic order.
Value lexicographic_order(const Value& rows) {
  if (rows.size(1) == 1) return sort_with_indices(flatten(rows), 0).second;
  const auto sort_by_column = [&](const Value& done, const Values& order) {
    const Value column = flatten(dynamic_slice_axis(rows, 1, rows.size(1) - 1 - done, 1));
    return Values{take(order[0], sort_with_indices(take(column, order[0], 0), 0).second, 0)};
  };
  return for_loop(rows.size(1), {iota(rows.size(0), counting_type(rows.size(0)))}, sort_by_column)[0];
}

// The distinct slices of x along `axis`.
Unique unique_slices(const Value& x, int64_t axis, Duplicates duplicates) {
  check_dtype(!is_complex(x.dtype()), x.dtype());
  const int64_t size = x.size(axis);
  if (size == 0) return {x, no_indices(), no_indices()};
  const bool sorts = duplicates == Duplicates::anywhere;
  const Value given = reshape(move_axis(x, axis, 0), {size, x.numel() / size});
  const Value order = sorts ? lexicographic_order(given) : iota(size, counting_type(size));
  const Value rows = sorts ? take(given, order, 0) : given;
  const Value differs = amax(ne(slice_axis(rows, 0, 1, size), slice_axis(rows, 0, 0, size - 1)), {1});
  const Value begins = pad_axis(differs, true, 0, 1, 0);
  const Value firsts = nonzero_positions(begins, read_count(begins));
  const Value groups = cumulative(Combiner::add, begins.to(order.dtype()), 0) - 1;
  const Value inverse = sorts ? put(Combiner::replace, groups, order, groups, 0, /*unique=*/true) : groups;
  const Value counts = pad_axis(firsts, size, 0, -1, 1) - firsts;
  return {take(x, take(order, firsts, 0), axis), inverse.to(DType::s64), counts.to(DType::s64)};
}

Unique unique_elements(const Value& x, Duplicates duplicates, bool with_inverse, bool with_counts) {
  const auto [values, inverse, counts] = unique_slices(flatten(x), 0, duplicates);
  return {values, with_inverse ? reshape(inverse, x.shape()) : no_indices(), with_counts ? counts : no_indices()};
}
const Lowering unique_op{"_unique2", [](const Value& x, Ignored /*sorted*/, bool with_inverse, bool with_counts) {
                           return unique_elements(x, Duplicates::anywhere, with_inverse, with_counts);
                         }};
const Lowering unique_without_counts_op{"_unique", [](const Value& x, Ignored /*sorted*/, bool with_inverse) {
                                          const Unique all =
                                              unique_elements(x, Duplicates::anywhere, with_inverse, false);
                                          return std::pair{all[0], all[1]};
                                        }};

template <Duplicates duplicates>
Unique unique_along(const Value& x, int64_t dim) {
  check_index(x.rank() > 0, "Dimension specified as ", dim, " but tensor has no dimensions");
  const int64_t axis = wrap_axis(dim, x.rank());
  check(product(x.shape().without(axis)) > 0, "unique cannot be applied along dimension ", dim, " of ", x,
        ", as another dimension has size 0");
  return unique_slices(x, axis, duplicates);
}
const Lowering unique_dim_op{"unique_dim", unique_along<Duplicates::anywhere>};
const Lowering unique_dim_consecutive_op{"unique_dim_consecutive", unique_along<Duplicates::consecutive>};

Unique unique_consecutive(const Value& x, bool with_inverse, bool with_counts, std::optional<int64_t> dim) {
  if (dim && (*dim != 0 || x.rank() != 1)) return unique_along<Duplicates::consecutive>(x, *dim);
  return unique_elements(x, Duplicates::consecutive, with_inverse, with_counts);
}
const Lowering unique_consecutive_op{"unique_consecutive", unique_consecutive};

}  // namespace
}  // namespace systolic::ops
