// Strided views. This is the only module that knows about strides.
//
// A storage's contents are one Value of any shape and dtype, whose elements in row-major order are the storage's
// bytes. Reading a view is a function of that Value, and writing through one gives the storage's next Value.
#pragma once

#include "ir/reduce.h"

namespace systolic::views {

// Strides and offset count elements of `type.dtype`.
struct View {
  Type type;
  Dims strides;
  int64_t offset = 0;

  // How many bytes of storage it needs.
  int64_t reach() const;
  // Its axes from the largest stride to the smallest. Axes that address a single element stay where they are.
  Dims memory_order() const;
  // Whether it addresses each of the first `bytes` bytes exactly once.
  bool covers(int64_t bytes) const;
  // False if no two of its elements can share memory.
  bool may_overlap() const;
};

// `contents` must span view.reach() bytes.
Value read(const Value& contents, const View& view);

// `contents` is undefined for a storage of `storage_bytes` that was never written.
Value write(const Value& contents, int64_t storage_bytes, const View& view, const Value& update);

// A write through a view whose elements overlap. Only those that `update` changes count: any one of them replaces the
// element in memory, or all add their differences to it.
Value write_changes(const Value& contents, int64_t storage_bytes, const View& view, const Value& update, Combiner how);

// The same bytes as another dtype, padded with zeros to a whole number of elements.
Value reinterpret(const Value& contents, DType dtype);

}  // namespace systolic::views
