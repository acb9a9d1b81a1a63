// The two copies with which FSDP takes apart what it has gathered, and lines up what it will scatter.
#include "ir/flat_rows.h"
#include "ops/support/lowering.h"

namespace systolic::ops {
namespace {

Values split_with_sizes_copy(const Value& x, const Dims& sizes, int64_t dim, const Values& outs) {
  check(outs.size() == sizes.size(), "expected an out= argument of size ", sizes.size(), ", got size ", outs.size());
  for (const Value& out : outs) {
    check(out.dtype() == x.dtype(), "Expected out tensor to have dtype ", x.dtype(), ", but got ", out.dtype());
  }
  check(x.rank() > 0, "split expects at least a 1-dimensional tensor");
  dim = wrap_axis(dim, x.rank());
  int64_t total = 0;
  Dims widths;
  for (const int64_t size : sizes) {
    check(size >= 0, "split_with_sizes expects split_sizes have only non-negative entries, but got ", sizes);
    total += size;
    widths.push_back(size * product(x.shape().from(dim + 1)));
  }
  check(total == x.size(dim), "split_with_sizes expects split_sizes to sum exactly to ", x.size(dim),
        " (input tensor's size at dimension ", dim, "), but got split_sizes=", sizes);
  Values parts = split_columns(flatten(x), std::max<int64_t>(product(x.shape().first(dim)), 1), widths);
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = reshape(parts[i], x.shape().with(dim, sizes[i]));
  return parts;
}
const Lowering split_with_sizes_copy_op{"split_with_sizes_copy.out", split_with_sizes_copy};

// Pads each tensor to `chunks` equal parts along `dim`, and joins the first parts of all, then the second, and so on.
Value chunk_cat(const Values& tensors, int64_t dim, int64_t chunks) {
  check(chunks >= 1, "_chunk_cat expects positive num_chunks");
  check(!tensors.empty(), "_chunk_cat expects a non-empty input tensor list");
  const Value& first = tensors[0];
  if (std::ranges::all_of(tensors, [&](const Value& x) { return x.rank() == first.rank(); })) {
    dim = wrap_axis(dim, first.rank());
  }
  check(dim >= 0, "_chunk_cat expects non-negative dim when input tensors have different ndims");
  Values flats;
  for (const Value& x : tensors) {
    check(x.numel() > 0, "_chunk_cat expects non-empty tensor");
    check(x.dtype() == first.dtype(), "_chunk_cat expects all input tensors with the same dtype");
    check(dim < x.rank(), "_chunk_cat expects dim < ndim for all input tensors");
    check(x.shape().first(dim) == first.shape().first(dim),
          "_chunk_cat expects same sizes of 0,...,dim-1 dimensions for all tensors");
    flats.push_back(flatten(pad_axis(x, 0, dim, 0, ceil_div(x.size(dim), chunks) * chunks - x.size(dim))));
  }
  const Dims rows = first.shape().first(dim) + Dims{chunks};
  const Value joined = join_columns(flats, product(rows));
  return reshape(joined, rows + Dims{joined.numel() / product(rows)});
}
const Lowering chunk_cat_op{"_chunk_cat.out", chunk_cat};

}  // namespace
}  // namespace systolic::ops
